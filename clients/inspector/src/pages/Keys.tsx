import { pb } from "@sandlot/client";
import { Plus } from "lucide-react";
import { useState } from "react";
import { Code } from "../parts/Code";
import { Button, Dialog, Field } from "../parts/controls";
import { ago, ms, words } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { Table } from "../parts/Table";
import { all, calls } from "../server/connection";

const { VIEWER, APPROVER, DEVELOPER, ADMIN } = pb.Key_Role;
const stub = calls.projects;

export function Keys() {
  const [making, setMaking] = useState(false);
  const [made, setMade] = useState<pb.Key>();
  const [doomed, setDoomed] = useState<pb.Key>();
  const { value: keys = [], error } = useLoaded(
    (signal) => all(calls.list(stub.listKeys, {}, (page) => page.keys, { signal })),
    `${made?.id} ${doomed?.id}`,
  );
  async function make(form: FormData) {
    const key = { name: String(form.get("name")).trim(), role: Number(form.get("role")) };
    setMade(await calls.unary(stub.createKey, { key }));
  }
  return (
    <>
      <div className="actions">
        <h2>Keys</h2>
        <Button className="push" icon={Plus} onClick={() => setMaking(true)}>
          New key
        </Button>
      </div>
      {error && <p className="bad">{error.message}</p>}
      {made && (
        <section className="card" aria-label="The new key">
          <p>Copy the key “{made.name}” now. It is not shown again.</p>
          <Code text={made.secret} />
        </section>
      )}
      <Table
        label="Keys"
        head={["Name", "Id", "Role", "Last used", "Expires", ""]}
        rows={keys.map((key) => [
          key.name,
          key.id,
          words(pb.Key_Role[key.role]),
          key.lastUseTime ? ago(ms(key.lastUseTime)) : "Never",
          key.expireTime ? new Date(ms(key.expireTime) ?? 0).toLocaleDateString() : "Never",
          <Button key={key.id} className="quiet" onClick={() => setDoomed(key)}>
            Revoke
          </Button>,
        ])}
      />
      {making && (
        <Dialog title="New key" onClose={() => setMaking(false)} confirm={["Make the key", make]}>
          <Field label="Name">
            <input name="name" required />
          </Field>
          <Field label="Role">
            <select name="role">
              <option value={VIEWER}>Viewer: reads</option>
              <option value={APPROVER}>Approver: also answers requests</option>
              <option value={DEVELOPER}>Developer: runs sessions</option>
              <option value={ADMIN}>Admin: also manages keys and environments</option>
            </select>
          </Field>
        </Dialog>
      )}
      {doomed && (
        <Dialog
          title={`Revoke ${doomed.name}?`}
          danger
          onClose={() => setDoomed(undefined)}
          confirm={["Revoke", () => calls.unary(stub.deleteKey, { id: doomed.id })]}
        >
          <p>Whatever uses it, or a token made from it, is refused within seconds.</p>
        </Dialog>
      )}
    </>
  );
}
