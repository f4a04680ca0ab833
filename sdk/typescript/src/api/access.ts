import type * as models from "../generated/models.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";

export class KeysApi extends Resource {
  /** Makes a key that is no wider than the client's. Its `secret` is shown only this once. */
  create(request?: models.CreateChildKey & CallOptions): Promise<models.NewKey> {
    return this.http.call("create_child_key", [], request);
  }

  /** The keys that the client's key can revoke. */
  list(options?: models.ListChildKeysQuery & CallOptions): Pager<models.Key> {
    return this.http.list("list_child_keys", [], options);
  }

  /** The keys that descend from it end too. */
  revoke(key: string, options?: CallOptions): Promise<void> {
    return this.http.call("revoke_child_key", [key], options);
  }

  /** The key that the client uses. */
  current(options?: CallOptions): Promise<models.Key> {
    return this.http.call("get_own_key", [], options);
  }

  /** Makes a code that `signIn` exchanges for the client's key, once and within 2 minutes. */
  createSignInCode(options?: CallOptions): Promise<models.SignInCode> {
    return this.http.call("create_sign_in_code", [], options);
  }

  /** Exchanges a sign-in code, or a share link's code, for a key. The client needs no key. */
  signIn(request: models.SignIn & CallOptions): Promise<models.NewKey> {
    return this.http.call("sign_in", [], request);
  }
}

export class SecretsApi extends Resource {
  /** Stores a value that a network policy may send to `hosts`. No sandbox can read it. */
  set(name: string, request: models.SetSecret & CallOptions): Promise<void> {
    return this.http.call("set_secret", [name], request);
  }

  /** Their values are never returned. */
  list(options?: CallOptions): Pager<models.Secret> {
    return this.http.list("list_secrets", [], options);
  }

  delete(name: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_secret", [name], options);
  }
}
