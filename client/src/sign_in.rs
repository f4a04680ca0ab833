//! Links into the console: those that sign a browser in, and those that share a sandbox.

use coppice_proto::api::{CreateShare, Key, NewKey, NewShare, SignIn, SignInCode};
use url::Url;

use crate::{Client, Result, paging};

impl Client {
    /// Makes a code that stands for this client's key. It works once, for two minutes.
    pub async fn create_sign_in_code(&self) -> Result<SignInCode> {
        self.post(&["sign-in", "codes"])?.send_json().await
    }

    /// Exchanges a sign-in code, or a share link's, for its key. This client's own key is not used.
    pub async fn sign_in(&self, code: &str) -> Result<NewKey> {
        self.post(&["sign-in"])?.json(&SignIn::new(code)).send_json().await
    }

    /// Makes a link that shows one sandbox. [`Self::revoke_child_key`] ends it.
    pub async fn create_share(&self, sandbox: &str, request: &CreateShare) -> Result<NewShare> {
        self.post(&["sandboxes", sandbox, "shares"])?.json(request).send_json().await
    }

    /// The keys of the sandbox's share links that this client may revoke, oldest first.
    pub async fn shares(&self, sandbox: &str) -> Result<Vec<Key>> {
        paging::all(|paging| async move {
            self.get(&["sandboxes", sandbox, "shares"])?.query(&paging).send_json().await
        })
        .await
    }

    /// The URL that opens the console with a code, at its first page or at a sandbox's.
    pub fn console_url(&self, sandbox: Option<&str>, code: &str) -> Url {
        let mut url = match sandbox {
            Some(sandbox) => self.url_for(&["console", "sandboxes", sandbox]),
            None => self.url_for(&["console", ""]),
        };
        url.set_fragment(Some(&format!("code={code}")));
        url
    }
}
