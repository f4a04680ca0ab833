//! Cuts a `RUN --mount` into its options. Any value but `from` may hold variables, so the planner
//! reads them.

use crate::{Result, error::invalid};

/// Each option's name in lower case, and its value if it has one.
#[derive(Debug)]
pub struct MountFlag(pub Vec<(String, Option<String>)>);

impl MountFlag {
    /// The quotes of a flag are removed first. What remains is a line of CSV, in which double
    /// quotes protect a comma.
    pub fn parse(flag: &str) -> Result<Self> {
        let (mut fields, mut field) = (Vec::new(), String::new());
        let (mut flag_quote, mut in_csv_quotes) = (None, false);
        for character in flag.chars() {
            match (character, flag_quote) {
                ('"' | '\'', None) => flag_quote = Some(character),
                _ if flag_quote == Some(character) => flag_quote = None,
                ('"', _) => in_csv_quotes = !in_csv_quotes,
                (',', _) if !in_csv_quotes => fields.push(std::mem::take(&mut field)),
                _ => field.push(character),
            }
        }
        if flag_quote.is_some() || in_csv_quotes {
            return Err(invalid!("a closing quote is missing in --mount"));
        }
        let options = fields.into_iter().chain([field]).map(|field| match field.split_once('=') {
            Some((name, value)) => (name.to_ascii_lowercase(), Some(value.to_owned())),
            None => (field.to_ascii_lowercase(), None),
        });
        Ok(Self(options.collect()))
    }

    /// The stage, image or template that its files come from.
    pub fn origin(&self) -> Option<&str> {
        self.written("from").filter(|name| !name.is_empty())
    }

    /// A type that is a variable may turn out to be `bind`.
    pub fn may_read_the_context(&self) -> bool {
        let kind = self.written("type").unwrap_or("bind");
        self.origin().is_none() && (kind.eq_ignore_ascii_case("bind") || kind.contains('$'))
    }

    fn written(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|option| option.0 == name)?.1.as_deref()
    }
}
