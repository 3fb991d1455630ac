import { newId } from "#client/inputs";
import { Dialog, Field } from "../parts/controls";
import { toast } from "../parts/Toast";
import { go } from "../route";
import { upload } from "../server/connection";

export function Import({ close }: { close: () => void }) {
  async function send(form: FormData) {
    const query = {
      id: newId(),
      cwd: String(form.get("cwd")).trim(),
      trustSettings: String(form.has("trust")),
    };
    const session = await upload("POST", "/v1/sessions:import", query, form.get("archive") as File);
    go("sessions", session.id);
    if (session.leftOut?.length) toast(`Left out of the import: ${session.leftOut.join(", ")}.`, "bad");
  }
  return (
    <Dialog title="Import an archive" onClose={close} confirm={["Import", send]}>
      <Field label="Archive">
        <input type="file" name="archive" required />
      </Field>
      <Field label="Folder to work in">
        <input name="cwd" placeholder="A new one, with the archive’s files" />
      </Field>
      <label className="check">
        <input type="checkbox" name="trust" />
        Trust its settings, which can run commands
      </label>
    </Dialog>
  );
}
