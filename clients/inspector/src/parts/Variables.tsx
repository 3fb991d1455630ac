import { Field } from "./controls";

type Values = Record<string, string>;
type Props = { names: string[]; values: Values; onChange: (values: Values) => void };

/** The values for a profile's prompt template. One that is left empty is not sent. */
export const given = (names: string[], values: Values): Values =>
  Object.fromEntries(Object.entries(values).filter(([name, value]) => value && names.includes(name)));

export function Variables({ names, values, onChange }: Props) {
  if (!names.length) return null;
  return (
    <div className="fields">
      {names.map((name) => (
        <Field key={name} label={name}>
          <input
            value={values[name] ?? ""}
            onChange={({ target }) => onChange({ ...values, [name]: target.value })}
          />
        </Field>
      ))}
    </div>
  );
}
