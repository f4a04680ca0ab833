//! The OpenAPI document: the handlers' own descriptions, and what holds for all of them.

use coppice_proto::api::{Change, ErrorBody, Exit, Gap, Output};
use utoipa::{
    OpenApi as _, PartialSchema,
    openapi::{
        Content, InfoBuilder, OpenApi, Ref, RefOr, Required, ResponseBuilder,
        path::{Operation, ParameterBuilder, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(ErrorBody, Output, Gap, Exit, Change)), security(("key" = [])))]
struct CommonComponents;

/// The parameters that mean the same on every route that has them.
const PARAMETER_DESCRIPTIONS: [(&str, &str); 16] = [
    ("sandbox", "A sandbox's id or name."),
    ("snapshot", "A snapshot's id or name."),
    ("volume", "A volume's id or name."),
    ("version", "A version's name."),
    ("command", "A command's id."),
    ("worker", "A worker's name."),
    ("tenant", "A tenant's name."),
    ("label", "`NAME=VALUE`. All that are given must match."),
    ("newest_first", "Reverses the order."),
    ("limit", "The most items on the page: 1 to 1000, and 100 if left out."),
    ("cursor", "The `next_cursor` of the page before."),
    ("path", "A path in the sandbox. A relative one, or `~/…`, starts at the user's home."),
    ("path_base64", "In place of `path`, the `path_base64` of an entry whose path is not UTF-8."),
    ("user", "The guest user. Relative paths start in its home directory."),
    ("depth", "How many levels: 1 to 32, and 1 if left out."),
    ("exclude", "A pattern for paths to leave out, as in `.gitignore` but without `!`."),
];

pub fn document(handlers: OpenApi) -> String {
    let mut api = CommonComponents::openapi().merge_from(handlers);
    api.info = InfoBuilder::new()
        .title("Coppice")
        .version("1")
        .description(Some(
            "Linux microVMs that can be suspended, restored and branched. Requests refuse unknown \
             fields. Responses may gain fields, states and error codes. Each route's `security` \
             names the scope that it needs: `read`, `use` or `manage`, of which each includes those \
             before it. With `tenant` the key must not be limited to a sandbox, to labels or to \
             volumes, and `admin` means an admin key.",
        ))
        .build();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("key", bearer);

    for (route, path) in &mut api.paths.paths {
        if let Some(post) = &mut path.post {
            let about = "A repeat with the same key joins the first request, for 24 hours.";
            add_header::<String>(post, "Idempotency-Key", about);
            if ["commands", "files"].iter().any(|it| route.contains(&format!("{{sandbox}}/{it}"))) {
                let about = "Has no effect, and fails, unless the sandbox is in this generation.";
                add_header::<u32>(post, "Coppice-Generation", about);
            }
        }
        [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete]
            .into_iter()
            .flatten()
            .for_each(add_defaults);
    }
    api.to_pretty_json().expect("the document has only string keys") + "\n"
}

fn add_header<T: PartialSchema>(operation: &mut Operation, name: &str, description: &str) {
    let header = ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Header)
        .required(Required::False)
        .description(Some(description))
        .schema(Some(T::schema()));
    operation.parameters.get_or_insert_default().push(header.build().into());
}

fn add_defaults(operation: &mut Operation) {
    for parameter in operation.parameters.iter_mut().flatten() {
        if let RefOr::T(parameter) = parameter
            && let Some((_, description)) =
                PARAMETER_DESCRIPTIONS.iter().find(|(name, _)| *name == parameter.name)
        {
            parameter.description.get_or_insert_with(|| (*description).to_owned());
        }
    }
    let error = ResponseBuilder::new()
        .description("An error. A 429 or 503 has a Retry-After header.")
        .content("application/json", Content::new(Some(Ref::from_schema_name("ErrorBody"))));
    operation.responses.responses.insert("default".to_owned(), error.build().into());
}
