// Reading JSON schemas.

const DEEPEST_EXAMPLE = 3;

/** The schema with its reference followed, and without the choice of null, which an empty field stands for. */
export function resolve(schema, root) {
  const { $ref, anyOf, ...own } = schema;
  const options = anyOf?.filter((option) => option.type !== "null");
  if ($ref) return { ...root.$defs?.[$ref.split("/").at(-1)], ...own };
  if (options?.length === 1) return { ...resolve(options[0], root), ...own };
  return options ? { ...own, anyOf: options } : own;
}

export const takes = (schema, type) => [schema, ...(schema.anyOf ?? [])].some((option) => option.type === type);

export const defaultOf = (schema) => (schema.default == null ? "" : JSON.stringify(schema.default));

/** A value's shape, for a placeholder. */
export function example(given, root, depth = 0) {
  const schema = resolve(given, root);
  const inner = (part) => example(part ?? {}, root, depth + 1);
  if (depth > DEEPEST_EXAMPLE) return "…";
  if (takes(schema, "string")) return '"text"';
  if (schema.type === "integer") return "42";
  if (schema.type === "number") return "1.5";
  if (schema.type === "array") return `[${inner(schema.items)}, …]`;
  return schema.additionalProperties?.type ? `{"42": ${inner(schema.additionalProperties)}}` : "{…}";
}

/** The description, and the bounds that are small enough to matter. */
export function describe(schema) {
  const signs = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
  const bounds = Object.keys(signs).filter((key) => Math.abs(schema[key]) < 1e9);
  const range = bounds.map((key) => `${signs[key]}\u00a0${schema[key]}`).join(", ");
  return [schema.description?.replaceAll("`", ""), range && `(${range})`].filter(Boolean).join(" ");
}
