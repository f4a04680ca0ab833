//! The tools. Each is a struct of its arguments, whose doc comments are what the model reads.

mod commands;
mod edit;
mod ports;
mod read;
mod sandboxes;
mod timeline;

use std::ops::RangeInclusive;

use coppice_client::api::KeyScope;
use futures::{FutureExt, future::BoxFuture};
use rmcp::model::{JsonObject, ToolAnnotations};
use schemars::{
    JsonSchema, Schema, schema_for,
    transform::{RecursiveTransform, Transform},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    access::Access,
    error::{Result, ToolError},
};

pub static TOOLS: &[RegisteredTool] = &[
    RegisteredTool::of::<sandboxes::CreateSandbox>(),
    RegisteredTool::of::<sandboxes::ListSandboxes>(),
    RegisteredTool::of::<sandboxes::BranchSandbox>(),
    RegisteredTool::of::<sandboxes::DeleteSandbox>(),
    RegisteredTool::of::<commands::RunCommand>(),
    RegisteredTool::of::<commands::ReadOutput>(),
    RegisteredTool::of::<commands::StopCommand>(),
    RegisteredTool::of::<read::ReadFile>(),
    RegisteredTool::of::<edit::WriteFile>(),
    RegisteredTool::of::<edit::EditFile>(),
    RegisteredTool::of::<ports::PreviewPort>(),
    RegisteredTool::of::<timeline::ListSteps>(),
    RegisteredTool::of::<timeline::Diff>(),
    RegisteredTool::of::<timeline::Undo>(),
];

trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const EFFECT: Effect;
    /// What the key needs. The API enforces it, and this only keeps useless tools off the list.
    const SCOPE: KeyScope;
    /// Whether it makes or deletes sandboxes, which a key for one sandbox is not for.
    const CHANGES_SANDBOX_COUNT: bool = false;

    fn call(self, access: &Access) -> impl Future<Output = Result<String>> + Send;
}

/// What a call can do. Clients decide from this when to ask the user first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    ReadOnly,
    Additive,
    /// It can overwrite or remove something.
    Destructive,
    /// It can do anything in its sandbox, and reach what the network policy allows.
    Unrestricted,
}

pub struct RegisteredTool {
    pub name: &'static str,
    pub definition: fn() -> rmcp::model::Tool,
    scope: KeyScope,
    changes_sandbox_count: bool,
    call: fn(&Access, JsonObject) -> BoxFuture<'_, Result<String>>,
}

pub fn tool_names() -> impl Iterator<Item = &'static str> {
    TOOLS.iter().map(|tool| tool.name)
}

impl RegisteredTool {
    const fn of<T: Tool>() -> Self {
        Self {
            name: T::NAME,
            definition: definition::<T>,
            scope: T::SCOPE,
            changes_sandbox_count: T::CHANGES_SANDBOX_COUNT,
            call: |access, arguments| {
                async move { parse::<T>(arguments)?.call(access).await }.boxed()
            },
        }
    }

    pub fn check_allowed(&self, access: &Access) -> Result<()> {
        let why = if access.settings.disabled_tools.iter().any(|it| it == self.name) {
            "it is turned off".into()
        } else if !access.key.scopes.contains(&self.scope) {
            format!("the API key lacks the scope `{}`", self.scope)
        } else if self.changes_sandbox_count && access.key.sandbox.is_some() {
            "the API key is for one sandbox".into()
        } else {
            return Ok(());
        };
        let name = self.name;
        Err(ToolError::new(format!(
            "You cannot use {name}: {why}. Do without it, or ask the user."
        )))
    }

    pub async fn call(&self, access: &Access, arguments: JsonObject) -> Result<String> {
        self.check_allowed(access)?;
        (self.call)(access, arguments).await
    }
}

fn definition<T: Tool>() -> rmcp::model::Tool {
    let mut schema = schema_for!(T);
    RecursiveTransform(simplify).transform(&mut schema);
    let mut schema = std::mem::take(schema.ensure_object());
    let description = schema.remove("description").unwrap_or_default();
    let description = description.as_str().unwrap_or_default().to_owned();
    schema.retain(|keyword, _| !matches!(keyword.as_str(), "title" | "$schema"));
    schema.entry("properties").or_insert_with(|| JsonObject::new().into());
    let annotations = ToolAnnotations::new()
        .read_only(T::EFFECT == Effect::ReadOnly)
        .destructive(matches!(T::EFFECT, Effect::Destructive | Effect::Unrestricted))
        .open_world(T::EFFECT == Effect::Unrestricted);
    rmcp::model::Tool::new(T::NAME, description, schema).annotate(annotations)
}

/// Keeps to the part of JSON Schema that every model's API takes: one type for each argument, and
/// none of Rust's formats.
fn simplify(schema: &mut Schema) {
    schema.remove("format");
    if let Some(types) = schema.get_mut("type")
        && let Some(first) = types.get(0).cloned()
    {
        *types = first;
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}

/// Some models send null for each argument that they mean to leave out.
fn parse<T: DeserializeOwned>(mut arguments: JsonObject) -> Result<T> {
    arguments.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Value::Object(arguments)).map_err(|error| {
        ToolError::new(format!("Invalid arguments: {error}. Correct them, and call again."))
    })
}

fn check_range(argument: &str, value: u32, range: RangeInclusive<u32>) -> Result<u32> {
    let (min, max) = (range.start(), range.end());
    let outside = || ToolError::new(format!("Give {argument} a value from {min} to {max}."));
    range.contains(&value).then_some(value).ok_or_else(outside)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_argument_has_a_description_and_one_plain_type() {
        for tool in TOOLS {
            let rmcp::model::Tool { name, description, input_schema, .. } = (tool.definition)();
            assert!(description.as_ref().is_some_and(|it| it.len() > 20), "{name}");
            assert_eq!(input_schema["additionalProperties"], false, "{name}");
            for (argument, schema) in input_schema["properties"].as_object().unwrap() {
                assert!(schema["description"].is_string(), "{name} {argument}");
                assert!(schema["type"].is_string(), "{name} {argument}");
                assert!(schema.get("format").is_none(), "{name} {argument}");
            }
        }
    }

    #[test]
    fn a_wrong_argument_is_named_and_null_means_left_out() {
        let parsed = |arguments: Value| {
            parse::<timeline::Undo>(arguments.as_object().unwrap().clone()).map(drop)
        };
        assert_eq!(parsed(json!({"sandbox": "a", "steps": null})), Ok(()));
        for (arguments, named) in [
            (json!({}), "`sandbox`"),
            (json!({"sandbox": "a", "steps": "two"}), "steps: "),
            (json!({"sandbox": "a", "network": {}}), "`network`"),
        ] {
            assert!(parsed(arguments).unwrap_err().message.contains(named), "{named}");
        }
    }
}
