//! Images that buildah makes from nothing, in a real registry and on disk.

mod cache;
mod local;
mod logins;
mod proxies;
mod registry;
mod relay;
mod retries;
mod servers;

use std::{fs, path::PathBuf, process::Command};

use coppice_image::{Base, Budget, Image, Result, stream};
use futures::TryStreamExt;
use tempfile::TempDir;

use crate::{dir, listing};

const DOCKERFILE: &str = r#"Dockerfile=FROM scratch
COPY one /one
COPY two /two
ENV GREETING="hello there" EQUATION=a=b
USER 1000:50
WORKDIR /
ENTRYPOINT ["/one"]
CMD ["--serve"]
"#;

/// Buildah, with a store of its own that holds the image `sample`.
struct Buildah(TempDir);

impl Buildah {
    fn new() -> Self {
        let buildah = Self(dir(&[DOCKERFILE, "one=1", "two=2"]));
        buildah.run("bud --layers --tag sample .");
        buildah
    }

    fn run(&self, arguments: &str) {
        let mut command = Command::new("buildah");
        command.arg("--root").arg(self.path("store")).arg("--runroot").arg(self.path("run"));
        command.arg("--storage-driver=vfs").args(arguments.split(' '));
        let output = command.current_dir(&self.0).output().expect("these tests need buildah");
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }
}

async fn layers(image: &Image, budget: &Budget) -> Result<Vec<Vec<String>>> {
    let Base::Image { layers, .. } = image.base() else { panic!("an image is no template") };
    let mut listings = Vec::new();
    for index in 0..layers.len() {
        let layer = image.layer(index, &std::env::temp_dir(), budget).await?;
        let pieces: Vec<_> = stream(|out| layer.write(out)).try_collect().await?;
        listings.push(listing(&pieces.concat()));
    }
    Ok(listings)
}

async fn assert_is_sample(image: Result<Image>) {
    let image = image.unwrap();
    assert_eq!(layers(&image, &Budget::default()).await.unwrap(), [["one=1"], ["two=2"]]);
    let Base::Image { settings, .. } = image.base() else { panic!("an image is no template") };
    assert_eq!([&settings.env["GREETING"], &settings.env["EQUATION"]], ["hello there", "a=b"]);
    assert_eq!([&settings.user, &settings.workdir], ["1000:50", "/"]);
    assert_eq!(settings.start_command(), ["/one", "--serve"]);
}
