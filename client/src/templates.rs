//! Templates, their builds, and the files that builds read.

use async_stream::try_stream;
use coppice_proto::api::{Build, BuildFile, BuildLine, BuildTemplate, Page, SetTag, Template};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::Method;

use crate::{
    Client, Error, Paging, Result, Upload, paging,
    sse::{Connection, ResumableStream},
};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum BuildEvent {
    Line(BuildLine),
    /// The last event. The build is ready, or has failed.
    End(Build),
}

/// It reconnects by itself, with no line lost or repeated, and gives up after a minute.
pub type BuildEvents = BoxStream<'static, Result<BuildEvent>>;

impl Client {
    pub async fn templates(&self) -> Result<Vec<Template>> {
        paging::all(|paging| self.template_page(paging)).await
    }

    /// Poll this during a first create to show the progress of the build.
    pub async fn template(&self, name: &str) -> Result<Template> {
        self.get(&["templates", name])?.send_json().await
    }

    /// Deletes all its versions and pools. No sandbox or snapshot is harmed.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        self.request(Method::DELETE, &["templates", name])?.send().await
    }

    /// Makes or moves a tag. `target` is a build's id, or another of the template's tags.
    pub async fn set_tag(&self, template: &str, tag: &str, target: &str) -> Result<Build> {
        let request = self.request(Method::PUT, &["templates", template, "tags", tag])?;
        request.json(&SetTag::new(target)).send_json().await
    }

    pub async fn delete_tag(&self, template: &str, tag: &str) -> Result<()> {
        self.request(Method::DELETE, &["templates", template, "tags", tag])?.send().await
    }

    /// Returns once the build has begun.
    pub async fn start_build(&self, template: &str, request: &BuildTemplate) -> Result<Build> {
        self.post(&["templates", template, "builds"])?.json(request).send_json().await
    }

    /// Newest first.
    pub async fn builds(&self, template: &str) -> Result<Vec<Build>> {
        let page: Page<Build> = self.get(&["templates", template, "builds"])?.send_json().await?;
        Ok(page.items)
    }

    pub async fn build(&self, id: &str) -> Result<Build> {
        self.get(&["builds", id])?.send_json().await
    }

    /// What it has logged so far.
    pub async fn build_log(&self, id: &str) -> Result<Vec<BuildLine>> {
        let page: Page<BuildLine> = self.get(&["builds", id, "log"])?.send_json().await?;
        Ok(page.items)
    }

    /// Its log from the first line, and then its end.
    pub async fn follow_build(&self, id: &str) -> Result<BuildEvents> {
        let (client, id) = (self.clone(), id.to_owned());
        let follow = move || client.get(&["builds", &id, "events"]);
        let (connection, start) = Connection::open(follow()?).await?;
        let mut stream = ResumableStream::new(connection, &start, follow);
        let events = try_stream! {
            loop {
                let message = stream.next().await?;
                match &*message.event {
                    "line" => yield BuildEvent::Line(serde_json::from_str(&message.data)?),
                    "end" => break yield BuildEvent::End(serde_json::from_str(&message.data)?),
                    _ => {}
                }
            }
        };
        Ok(events.boxed())
    }

    /// The build, once it is ready or has failed.
    pub async fn wait_for_build(&self, id: &str) -> Result<Build> {
        let mut events = self.follow_build(id).await?;
        while let Some(event) = events.try_next().await? {
            if let BuildEvent::End(build) = event {
                return Ok(build);
            }
        }
        Err(Error::Protocol("the build's events have no end".into()))
    }

    /// Returns once the build has ended, whether or not this call ended it.
    pub async fn cancel_build(&self, id: &str) -> Result<Build> {
        self.post(&["builds", id, "cancel"])?.send_json().await
    }

    pub async fn build_file(&self, name: &str) -> Result<BuildFile> {
        self.get(&["build-files", name])?.send_json().await
    }

    /// Uploads a context or an image's archive, as a tar, for builds to name.
    pub async fn put_build_file(&self, name: &str, tar: impl Into<Upload>) -> Result<BuildFile> {
        self.request(Method::PUT, &["build-files", name])?.body(tar.into().0).send_json().await
    }

    /// Forgets the build files, and the results of earlier builds' steps.
    pub async fn clear_build_cache(&self) -> Result<()> {
        self.request(Method::DELETE, &["build-cache"])?.send().await
    }

    async fn template_page(&self, paging: Paging) -> Result<Page<Template>> {
        self.get(&["templates"])?.query(&paging).send_json().await
    }
}
