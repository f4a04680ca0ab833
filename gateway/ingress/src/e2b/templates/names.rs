//! E2B's names for templates, tags and builds, and ours.

use std::fmt;

use coppice_proto::{
    BuildId, Code, Result,
    cluster::{DEFAULT_TAG, E2B_BASE_TEMPLATE},
};

use crate::service::invalid;

pub const E2B_DEFAULT_TAG: &str = "default";
/// The image that a client builds on unless it is told another.
const BASE_IMAGE: &str = "e2bdev/base";

/// The settings of a build that has not started yet. They are encoded in the template id that the
/// client is given, as in `name~cpu.2~tag.v1`, and the client sends that id back.
#[derive(Debug, Default, PartialEq)]
pub struct BuildSpec {
    pub name: String,
    pub tags: Vec<String>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub free_disk_mib: Option<u32>,
}

impl BuildSpec {
    pub fn parse(id: &str) -> Result<Self> {
        let mut spec = Self { name: name(id).into(), ..Self::default() };
        for part in id.split('~').skip(1) {
            let malformed = || invalid(format!("{id:.200} is not an id that a request was given"));
            let (key, value) = part.split_once('.').ok_or_else(malformed)?;
            let number = || value.parse().map(Some).map_err(|_| malformed());
            match key {
                "tag" => spec.tags.push(value.into()),
                "cpu" => spec.vcpus = number()?,
                "memory" => spec.memory_mib = number()?,
                "free" => spec.free_disk_mib = number()?,
                _ => return Err(malformed()),
            }
        }
        Ok(spec)
    }
}

impl fmt::Display for BuildSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        let sizes =
            [("cpu", self.vcpus), ("memory", self.memory_mib), ("free", self.free_disk_mib)];
        for (key, size) in sizes {
            size.map_or(Ok(()), |size| write!(f, "~{key}.{size}"))?;
        }
        self.tags.iter().try_for_each(|tag| write!(f, "~tag.{tag}"))
    }
}

/// `name` or `name:tag`, where an id may stand for the name.
pub fn split(handle: &str) -> (&str, Option<&str>) {
    handle.split_once(':').map_or((name(handle), None), |(id, tag)| (name(id), Some(tag)))
}

/// The template that an id stands for.
pub fn name(id: &str) -> &str {
    let name = id.split('~').next().unwrap_or(id);
    if name == BASE_IMAGE { E2B_BASE_TEMPLATE } else { name }
}

/// The template version that a handle refers to. A build's id is accepted in place of a tag.
pub fn reference(handle: &str) -> String {
    match split(handle) {
        (name, None) => name.into(),
        (name, Some(tag)) => match build_id(tag) {
            Ok(build) => format!("{name}@{build}"),
            Err(_) => format!("{name}:{}", from_e2b_tag(tag)),
        },
    }
}

pub fn is_base_image(image: &str) -> bool {
    let image = image.strip_prefix("docker.io/").unwrap_or(image);
    image.strip_suffix(":latest").unwrap_or(image) == BASE_IMAGE
}

pub fn from_e2b_tag(tag: &str) -> &str {
    if tag == E2B_DEFAULT_TAG { DEFAULT_TAG } else { tag }
}

pub fn to_e2b_tag(tag: &str) -> &str {
    if tag == DEFAULT_TAG { E2B_DEFAULT_TAG } else { tag }
}

/// Checks that the word is safe in an id or a URL. The scheduler applies further rules.
pub fn check_word(what: &str, word: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=128).contains(&word.len()) && word.bytes().all(is_plain) {
        return Ok(());
    }
    Err(invalid(format!("{what} is 1 to 128 letters, digits and any of `-_.`, unlike {word:.80?}")))
}

/// A UUID of version 8, whose free bits hold the build's id.
pub fn uuid(build: &str) -> String {
    let number = BuildId::number(build).unwrap_or_default();
    let (high, middle, low) = (number >> 60, number >> 48 & 0xfff, number & 0xffff_ffff_ffff);
    format!("{high:08x}-0000-8000-8{middle:03x}-{low:012x}")
}

pub fn build_id(text: &str) -> Result<BuildId> {
    let read = || {
        let (high, low) = text.split_once("-0000-8000-8")?;
        let number = u128::from_str_radix(&format!("{high}{}", low.replace('-', "")), 16).ok()?;
        Some(BuildId::from_number(number)).filter(|id| uuid(id.as_str()) == text)
    };
    read().ok_or_else(|| Code::NotFound.because(format!("there is no build {text:.80}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_spec_round_trips_through_its_id() {
        let tags = vec!["v1.2".into(), "cpu.4".into()];
        let spec = BuildSpec { name: "app".into(), tags, vcpus: Some(2), ..BuildSpec::default() };
        assert_eq!(spec.to_string(), "app~cpu.2~tag.v1.2~tag.cpu.4");
        assert_eq!(BuildSpec::parse(&spec.to_string()).unwrap(), spec);
        for malformed in ["app~", "app~cpu.x", "app~colour.red"] {
            assert!(BuildSpec::parse(malformed).is_err(), "{malformed}");
        }
    }

    #[test]
    fn a_build_has_one_uuid() {
        let build = BuildId::random();
        let text = uuid(build.as_str());
        assert_eq!(text.split('-').map(str::len).collect::<Vec<_>>(), [8, 4, 4, 4, 12]);
        assert_eq!(build_id(&text).unwrap(), build);
        for other in [format!("f{}", &text[1..]), format!("{text}-"), build.into()] {
            assert!(build_id(&other).is_err(), "{other}");
        }
    }

    #[test]
    fn each_of_e2bs_handles_leads_to_a_version() {
        let build = BuildId::random();
        assert_eq!(reference(&format!("app:{}", uuid(build.as_str()))), format!("app@{build}"));
        assert_eq!(
            ["app", "app:default", "app~cpu.2:v1", "e2bdev/base"].map(reference),
            ["app", "app:latest", "app:v1", "e2bdev-base"]
        );
    }
}
