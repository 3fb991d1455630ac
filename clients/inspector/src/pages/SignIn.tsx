import { Code } from "../parts/Code";
import { token } from "../server/token";

export function SignIn() {
  return (
    <main className="sign-in">
      <img src="icon.svg" alt="" width={44} height={44} />
      <h1>{token() ? "Your sign-in has ended" : "Sign in to Sandlot"}</h1>
      <p>Run this where the server runs, and open the link that it prints.</p>
      <Code text="sandlot ui" />
      <p className="muted">The link holds a token that expires. Sessions go on meanwhile.</p>
    </main>
  );
}
