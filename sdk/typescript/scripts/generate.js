// Writes src/generated/ from docs/openapi.json. With --check it only fails if those files are stale.

import { readFileSync, writeFileSync } from "node:fs";
import openapiTS, { astToString } from "openapi-typescript";
import ts from "typescript";

const SPEC = new URL("../../../docs/openapi.json", import.meta.url);
const OUTPUT = new URL("../src/generated/", import.meta.url);
const BANNER = "// Generated from docs/openapi.json by `npm run generate`. Do not edit.\n\n";

const spec = JSON.parse(readFileSync(SPEC, "utf8"));
const operations = Object.entries(spec.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => ({ ...operation, path, method })),
);

const jsonSchema = (message) => message?.content?.["application/json"]?.schema;
const parametersIn = (place, { parameters = [] }) => parameters.filter((it) => it.in === place);
const queryName = ({ operationId }) =>
  `${operationId.replace(/(?:^|_)(.)/g, (_, letter) => letter.toUpperCase())}Query`;

/** The API spells out each kind of page. The SDK has one generic `Page`. */
function typeName({ $ref }) {
  const name = $ref.split("/").pop();
  return name.startsWith("Page_") ? `Page<models.${name.slice("Page_".length)}>` : `models.${name}`;
}

/** An operation's query as one object. `Transport` turns `pageSize` and `labels` back. */
function querySchema(operation) {
  const parameters = parametersIn("query", operation);
  const properties = parameters.map(({ name, schema, description }) => {
    if (name !== "label") return [name === "limit" ? "pageSize" : name, { ...schema, description }];
    const labels = { type: "object", additionalProperties: { type: "string" } };
    return ["labels", { ...labels, description: "Only those that have all of these labels." }];
  });
  const required = parameters.filter((it) => it.required).map((it) => it.name);
  return { type: "object", properties: Object.fromEntries(properties), required };
}

/** Editors complete the values that a description lists, and later values still type-check. */
function openEnum({ type, description }) {
  const values = type === "string" && description?.match(/One of (.+)\. More may be added\.$/)?.[1];
  if (!values) return undefined;
  const { factory, SyntaxKind } = ts;
  const known = values.split(", ").map((value) => factory.createStringLiteral(value));
  const other = factory.createIntersectionTypeNode([
    factory.createKeywordTypeNode(SyntaxKind.StringKeyword),
    factory.createTypeLiteralNode([]),
  ]);
  return factory.createUnionTypeNode([...known.map(factory.createLiteralTypeNode), other]);
}

async function models() {
  const schemas = Object.fromEntries([
    ...Object.entries(spec.components.schemas).filter(([name]) => !name.startsWith("Page_")),
    ...operations
      .filter((operation) => parametersIn("query", operation).length > 0)
      .map((operation) => [queryName(operation), querySchema(operation)]),
  ]);
  const options = {
    defaultNonNullable: false,
    rootTypes: true,
    rootTypesKeepCasing: true,
    rootTypesNoSchemaPrefix: true,
    transform: openEnum,
  };
  return astToString(await openapiTS({ ...spec, paths: {}, components: { schemas } }, options));
}

function signature(operation) {
  const body = jsonSchema(operation.requestBody);
  const hasQuery = parametersIn("query", operation).length > 0;
  if (body && hasQuery) throw new Error(`${operation.operationId} has both a query and a body`);
  const params = body ? typeName(body) : hasQuery ? `models.${queryName(operation)}` : "unknown";
  const results = Object.entries(operation.responses)
    .filter(([status, response]) => status.startsWith("2") && jsonSchema(response))
    .map(([, response]) => typeName(jsonSchema(response)));
  const path = [...operation.path.matchAll(/\{(\w+)\}/g)].map(([, name]) => `${name}: string`);
  const result = [...new Set(results)].join(" | ") || "undefined";
  return `{ path: [${path.join(", ")}]; params: ${params}; result: ${result} }`;
}

function route({ method, path, requestBody }) {
  return JSON.stringify([method.toUpperCase(), path, Boolean(jsonSchema(requestBody))]);
}

const routes = () => `import type { Page } from "../http/pager.ts";
import type * as models from "./models.ts";

export interface Operations {
${operations.map((it) => `  ${it.operationId}: ${signature(it)};`).join("\n")}
}

export type Route = [method: string, path: string, hasJsonBody: boolean];

export const routes: Record<keyof Operations, Route> = {
${operations.map((it) => `  ${it.operationId}: ${route(it)},`).join("\n")}
};
`;

for (const [name, code] of [
  ["models.ts", await models()],
  ["routes.ts", routes()],
]) {
  const file = new URL(name, OUTPUT);
  if (!process.argv.includes("--check")) {
    writeFileSync(file, BANNER + code);
  } else if (readFileSync(file, "utf8") !== BANNER + code) {
    console.error(`src/generated/${name} is stale: run \`npm run generate\` in sdk/typescript`);
    process.exitCode = 1;
  }
}
