//! A sandbox's timeline.

use coppice_proto::api::{Page, Sandbox, Step, TimelineOptions, UndoSteps};

use crate::{Client, Paging, Result, paging};

impl Client {
    /// Every step that the sandbox keeps, oldest first. During an outage some may be missing, which
    /// [`Self::timeline_page`] reports as `partial`.
    pub async fn timeline(&self, sandbox: &str) -> Result<Vec<Step>> {
        self.timeline_with(sandbox, &TimelineOptions::default()).await
    }

    /// Lists the steps with options, such as a count of the files that each one changed.
    pub async fn timeline_with(
        &self,
        sandbox: &str,
        options: &TimelineOptions,
    ) -> Result<Vec<Step>> {
        paging::all(|paging| self.timeline_page(sandbox, options, paging)).await
    }

    pub async fn timeline_page(
        &self,
        sandbox: &str,
        options: &TimelineOptions,
        paging: Paging,
    ) -> Result<Page<Step>> {
        let request = self.get(&["sandboxes", sandbox, "timeline"])?;
        request.query(options).query(&paging).send_json().await
    }

    /// Puts the sandbox back to how it was before its last `steps` commands. A rollback to the
    /// snapshot in its `last_undo` reverses that.
    pub async fn undo(&self, sandbox: &str, steps: u32) -> Result<Sandbox> {
        let request = UndoSteps::default().steps(steps);
        self.post(&["sandboxes", sandbox, "undo"])?.json(&request).send_json().await
    }
}
