//! What a build is made from: its images, other templates, and the files that were uploaded.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    sync::Arc,
};

use anyhow::{Context as _, Result};
use bytes::{Buf, Bytes};
use coppice_image::{Base, Budget, Context, Digest, Image, Plan, Recipe, Settings, Source};
use coppice_proto::{
    Code,
    cluster::{
        BuiltDisk, Registry, Setup,
        assembly_event::{InputQuery, Kind},
        assembly_request::DiskJob,
        context_file,
        disk_spec::Source as Origin,
    },
};
use coppice_storage::ImageRef;
use tokio::{runtime::Handle, task::spawn_blocking};

use super::{Builds, LeaderStream, Progress, manifests::StoredManifests};
use crate::{host::Host, sys::info, template::registries, vm::snapshot::Keys};

/// The limit on tar entries. It applies to the uploaded files, and again to the layers and copies.
const ENTRIES: u64 = 2_000_000;
const READ_BYTES: u64 = 4 << 20;

pub struct Sources {
    pub recipe: Recipe,
    pub bases: BTreeMap<Source, Base>,
    pub context: Arc<Context>,
    pub images: BTreeMap<Source, Image>,
    pub templates: BTreeMap<Source, ImageRef>,
}

/// A build may unpack twice its disk's size, since later layers replace what earlier ones hold.
/// Disks are overcommitted, so it also gets at most a quarter of the host's free space.
pub fn budget(host: &Host, job: &DiskJob) -> Result<Budget> {
    let free = info::free_disk_mib(&host.data_dir)? << 20;
    Ok(Budget::new((2 * job.size.unwrap_or_default().disk_bytes()).min(free / 4), ENTRIES))
}

/// Stops the threads that unpack on a budget, if the build is dropped before they are done.
struct BudgetGuard(Budget);

impl Drop for BudgetGuard {
    fn drop(&mut self) {
        self.0.exhaust();
    }
}

impl Sources {
    pub async fn gather(
        builds: &Builds,
        job: &DiskJob,
        leader: &mut LeaderStream,
        progress: &Progress,
        known_bases: &BTreeMap<Source, Base>,
    ) -> Result<Self> {
        let (host, disk_spec) = (&builds.host, job.disk_spec.clone().unwrap_or_default());
        let origin = disk_spec.source.context("the job names no source")?;
        let (mut recipe, entries) = recipe(&origin)?;
        recipe.add_triggers(known_bases)?;
        let (files, dirs): (Vec<_>, Vec<_>) = entries
            .iter()
            .map(|it| context_file(it))
            .map(|(file, dir)| (file.to_owned(), dir.into()))
            .unzip();
        let templates = recipe.sources().filter_map(|source| match source {
            Source::Template(name) => Some(name.clone()),
            Source::Image(_) => None,
        });
        let query =
            InputQuery { templates: templates.collect(), files: files.clone(), steps: vec![] };
        let inputs = leader.request(query).await?;

        let (keys, mut tars) = (Keys::decode(&job.keys)?, Vec::new());
        for name in &files {
            let file = inputs.files.get(name).ok_or_else(|| deleted("build file", name))?;
            tars.push(StoredFile::new(host.store.image(ImageRef::from_bytes(file)?, keys.ring())));
        }
        let budget_guard = BudgetGuard(budget(host, job)?);
        let (mut bases, mut images, mut templates) = Default::default();
        for source in recipe.sources() {
            let base = match source {
                Source::Template(name) => {
                    let built =
                        inputs.templates.get(name).ok_or_else(|| deleted("template", name))?;
                    BTreeMap::insert(
                        &mut templates,
                        source.clone(),
                        ImageRef::from_bytes(&built.disk)?,
                    );
                    base(built.clone())
                }
                Source::Image(name) => {
                    progress.step(format!("looking up {source}"));
                    let image = match &origin {
                        Origin::Archive(archive) => {
                            let (tar, choice) = (tars.remove(0), archive.image.as_deref());
                            Image::from_archive(tar, choice, &host.data_dir, &budget_guard.0)
                                .await?
                        }
                        _ => pull(name, &disk_spec.registries, builds, job, leader).await?,
                    };
                    progress.note(format!("its id is {}", image.id()));
                    BTreeMap::entry(&mut images, source.clone()).or_insert(image).base()
                }
            };
            BTreeMap::insert(&mut bases, source.clone(), base);
        }
        let (scratch, budget) = (host.data_dir.clone(), budget_guard.0.clone());
        let tars = dirs.into_iter().zip(tars);
        let context = spawn_blocking(move || Context::read(tars, &scratch, &budget)).await??;
        Ok(Self { recipe, bases, context: Arc::new(context), images, templates })
    }

    pub async fn plan(self, tenant: String) -> Result<(Self, Plan)> {
        let plan = move || {
            let plan = Plan::new(&self.recipe, &self.bases, &self.context, &tenant)?;
            Ok((self, plan))
        };
        spawn_blocking(plan).await?
    }
}

/// Returns the recipe, and the names of the uploaded files that it reads.
fn recipe(origin: &Origin) -> Result<(Recipe, Vec<String>)> {
    let recipe = match origin.clone() {
        Origin::Image(name) => Recipe::of(Source::Image(name)),
        Origin::Template(name) => Recipe::of(Source::Template(name)),
        Origin::Archive(archive) => {
            let name = archive.image.unwrap_or_else(|| "the archive's image".into());
            return Ok((Recipe::of(Source::Image(name)), vec![archive.file]));
        }
        Origin::Dockerfile(file) => {
            Recipe::dockerfile(file.text.as_bytes(), file.args, file.target.as_deref())?
        }
        Origin::Steps(steps) => Recipe::steps(&steps)?,
    };
    Ok((recipe, origin.context().to_vec()))
}

fn base(BuiltDisk { disk, setup }: BuiltDisk) -> Base {
    let Setup { env, user, workdir, entrypoint, cmd, shell, on_build, .. } =
        setup.unwrap_or_default();
    let settings = Settings { env, user, workdir, entrypoint, cmd, shell, on_build };
    Base::Template { version: Digest::of(&disk).to_string(), settings }
}

fn deleted(kind: &str, name: &str) -> coppice_proto::Error {
    Code::NotFound.because(format!("the {kind} {name:.200} has just been deleted"))
}

async fn pull(
    name: &str,
    logins: &BTreeMap<String, Registry>,
    builds: &Builds,
    job: &DiskJob,
    leader: &mut LeaderStream,
) -> Result<Image> {
    let events = leader.events.clone();
    let notes = Progress::new(move |line| LeaderStream::send(&events, Kind::Line(line)));
    let access = registries::access(builds, logins, notes).await?;
    let mut cache = StoredManifests { store: &builds.host.store, job, leader };
    Ok(Image::pull_with_cache(name, &access, &mut cache).await?)
}

/// A blocking reader of a file in the store.
struct StoredFile {
    image: coppice_storage::Image,
    runtime: Handle,
    offset: u64,
    piece: Bytes,
}

impl StoredFile {
    fn new(image: coppice_storage::Image) -> Self {
        Self { image, runtime: Handle::current(), offset: 0, piece: Bytes::new() }
    }
}

impl Read for StoredFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let next = READ_BYTES.min(self.image.len() - self.offset);
        if self.piece.is_empty() && next > 0 {
            let piece = self.runtime.block_on(self.image.read(self.offset, next));
            let failed = |error| coppice_image::Error::Unreachable(format!("{error}"));
            (self.piece, self.offset) = (piece.map_err(failed)?, self.offset + next);
        }
        (&mut self.piece).reader().read(buffer)
    }
}
