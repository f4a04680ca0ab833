import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { useClient } from "../api";

/** The templates to choose from. A choice works without them, so there are none until they load. */
export function useTemplates(): models.Template[] {
  const client = useClient();
  const { data } = useQuery({
    queryKey: ["templates", "choices"],
    queryFn: ({ signal }) => client.templates.list({ signal }).all(),
  });
  return data ?? [];
}
