//! Requesting a build's ids, and starting the build.

use axum::{Json, extract::State};
use coppice_proto::{
    BuildId, Result,
    cluster::{
        DiskSpec, E2B_BASE_TEMPLATE, Network, Readiness, Registry, Size, SizeChoice,
        StartBuildRequest, disk_spec::Source,
    },
    limits::DEFAULT_BUILD_S,
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    names::{self, BuildSpec, E2B_DEFAULT_TAG, check_word},
    steps::{self, Base, Step, in_login_shell},
};
use crate::{
    e2b::{
        snapshots,
        unsupported::{refuse_if, unsupported},
    },
    service::invalid,
    web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, Path},
};

/// What E2B gives a build, and what the steps that were written for it may need.
const MEMORY_MIB: u32 = 1024;
const READY_S: u32 = 600;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Request {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
    /// This field and the next are ignored: any Coppice sandbox may be larger than its template.
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    #[serde(rename = "teamID")]
    team: Option<String>,
}

/// Stores nothing. The request's settings are encoded in the template id that it returns.
pub async fn request(
    AuthedJson(_, body): AuthedJson<Request>,
) -> ApiResult<(StatusCode, Audited, Json<Value>)> {
    refuse_if(body.team.is_some(), "teams (`teamID`)")?;
    let (name, tag) = body.name.split_once(':').map_or((&*body.name, None), |(a, b)| (a, Some(b)));
    let tags: Vec<_> =
        tag.map(Into::into).into_iter().chain(body.tags.unwrap_or_default()).collect();
    check_word("a template's name", name)?;
    tags.iter().try_for_each(|tag| check_word("a tag", tag))?;
    let spec = BuildSpec {
        name: name.into(),
        tags,
        vcpus: body.cpu_count,
        memory_mib: body.memory_mb,
        free_disk_mib: body.min_free_disk_mb,
    };
    let response = json!({
        "templateID": spec.to_string(),
        "buildID": names::uuid(BuildId::random().as_str()),
        "public": false,
        "names": [name],
        "aliases": [name],
        "tags": if spec.tags.is_empty() { json!([E2B_DEFAULT_TAG]) } else { json!(spec.tags) },
    });
    Ok((StatusCode::ACCEPTED, AuditDetails::target(name), Json(response)))
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Start {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    force: bool,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Login {
    Registry { username: String, password: String },
    Gcp { service_account_json: String },
    Aws {},
}

pub async fn start(
    State(services): State<AppState>,
    Path((id, build)): Path<(String, String)>,
    AuthedJson(caller, body): AuthedJson<Start>,
) -> ApiResult<(StatusCode, Audited)> {
    let (spec, build) = (BuildSpec::parse(&id)?, names::build_id(&build)?);
    snapshots::check_unused(&services, &caller.without_idempotency(), &spec.name).await?;
    let mut size = Size { memory_mib: MEMORY_MIB, ..Size::DEFAULT };
    let base = match body.template()? {
        None => Base::Image(body.from_image.clone().unwrap_or_default()),
        Some(reference) => {
            let base = services.templates.get(&caller.without_idempotency(), &reference).await?;
            let memory_mib = base.memory_mib.max(MEMORY_MIB);
            size = Size { vcpus: base.vcpus, memory_mib, disk_mib: base.disk_mib };
            if base.built_in { Base::BuiltIn(reference) } else { Base::Own(reference) }
        }
    };
    let size = SizeChoice {
        vcpus: Some(spec.vcpus.unwrap_or(size.vcpus)),
        memory_mib: Some(spec.memory_mib.unwrap_or(size.memory_mib)),
        disk_mib: Some(size.disk_mib.saturating_add(spec.free_disk_mib.unwrap_or_default())),
    };
    let request = StartBuildRequest {
        template: spec.name,
        tags: spec.tags.iter().map(|tag| names::from_e2b_tag(tag).into()).collect(),
        size: Some(size),
        ..body.translate(&base, &build)?
    };
    let build = services.templates.start_build(&caller, request).await?;
    Ok((StatusCode::ACCEPTED, AuditDetails::affected([&build.id])))
}

impl Start {
    /// The template that it builds on, unless that is an image.
    fn template(&self) -> Result<Option<String>> {
        match (&self.from_image, &self.from_template) {
            (Some(image), None) => {
                Ok(names::is_base_image(image).then(|| E2B_BASE_TEMPLATE.into()))
            }
            (None, Some(template)) => Ok(Some(names::reference(template))),
            _ => Err(invalid("give one of `fromImage` and `fromTemplate`")),
        }
    }

    /// Leaves the template's name, its tags and its size for the caller to set.
    fn translate(self, base: &Base, build: &BuildId) -> Result<StartBuildRequest> {
        let source = Some(Source::Steps(steps::translate(base, &self.steps, build)?));
        let mut disk_spec = DiskSpec { source, no_cache: self.force, ..DiskSpec::default() };

        let argv = |script: Option<String>| {
            script.filter(|it| !it.is_empty()).map(|it| in_login_shell(&it))
        };
        let mut start = argv(self.start_cmd);
        let ready = argv(self.ready_cmd).map(|command| Readiness {
            command: command.items,
            port: None,
            timeout_s: READY_S,
        });
        if let Base::Image(image) = base {
            // E2B never runs an image's own command.
            start.get_or_insert_default();
            if let Some(login) = self.from_image_registry {
                disk_spec.registries.insert(registry_of(image).into(), login.translate()?);
            }
        } else if self.from_image_registry.is_some() {
            return Err(invalid("`fromImageRegistry` is given, but this build pulls no image"));
        }
        Ok(StartBuildRequest {
            id: build.to_string(),
            disk_spec: Some(disk_spec),
            network: Some(Network { allow: vec!["public".into()], ..Network::default() }),
            start,
            ready,
            timeout_s: DEFAULT_BUILD_S,
            ..StartBuildRequest::default()
        })
    }
}

impl Login {
    fn translate(self) -> Result<Registry> {
        let (username, password) = match self {
            Self::Registry { username, password } => (username, password),
            Self::Gcp { service_account_json } => ("_json_key".into(), service_account_json),
            Self::Aws {} => {
                return Err(unsupported(
                    "AWS keys for a registry; log in as `AWS`, with the password that \
                     `aws ecr get-login-password` prints",
                ));
            }
        };
        Ok(Registry { username: Some(username), password: Some(password), plain_http: false })
    }
}

fn registry_of(image: &str) -> &str {
    let first = image.split_once('/').map(|(first, _)| first);
    first.filter(|it| it.contains(['.', ':']) || *it == "localhost").unwrap_or("docker.io")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_e2bs_base_image_stands_for_a_template() {
        for (image, template) in [
            ("e2bdev/base", Some("e2bdev-base")),
            ("docker.io/e2bdev/base:latest", Some("e2bdev-base")),
            ("debian:12", None),
        ] {
            let start = Start { from_image: Some(image.into()), ..Start::default() };
            assert_eq!(start.template().unwrap().as_deref(), template);
        }
    }

    fn from_image(image: &str, login: &Value) -> Result<DiskSpec> {
        let body = json!({"fromImage": image, "fromImageRegistry": login});
        let body: Start = serde_json::from_value(body).unwrap();
        Ok(body.translate(&Base::Image(image.into()), &BuildId::random())?.disk_spec.unwrap())
    }

    #[test]
    fn a_login_goes_to_the_images_registry_alone() {
        let login = json!({"type": "registry", "username": "me", "password": "secret"});
        for (image, registry) in [
            ("team/app:1.0", "docker.io"),
            ("app", "docker.io"),
            ("r.test:5000/app", "r.test:5000"),
        ] {
            let disk_spec = from_image(image, &login).unwrap();
            let (username, password) = (Some("me".into()), Some("secret".into()));
            let given = Registry { username, password, plain_http: false };
            assert!(disk_spec.registries == [(registry.into(), given)].into(), "{image}");
            assert!(!format!("{:?}", disk_spec.source.unwrap()).contains("secret"));
        }
    }

    #[test]
    fn aws_keys_are_refused_with_what_to_do_instead() {
        let error = from_image("a", &json!({"type": "aws", "awsRegion": "r"})).err().unwrap();
        assert!(error.message.contains("get-login-password"));
    }
}
