import { Code } from "../parts/Code";
import { Button, Field } from "../parts/controls";
import { useAction } from "../parts/hooks";
import { signIn, token } from "../server/token";

export function SignIn() {
  const [act, busy] = useAction();
  return (
    <main className="sign-in">
      <img src="icon.svg" alt="" width={44} height={44} />
      <h1>{token() ? "Your sign-in has ended" : "Sign in to Sandlot"}</h1>
      <p>Run this where the server runs, and open the link that it prints.</p>
      <Code text="sandlot ui" />
      <form
        onSubmit={(event) => {
          event.preventDefault();
          const key = String(new FormData(event.currentTarget).get("key")).trim();
          act(() => signIn(key).then(() => location.reload()));
        }}
      >
        <Field label="Or use a key" hint="This browser keeps it until you sign out.">
          <input name="key" type="password" placeholder="slk_…" required />
        </Field>
        <Button type="submit" className="primary" disabled={busy}>
          Sign in
        </Button>
      </form>
    </main>
  );
}
