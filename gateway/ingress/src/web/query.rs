//! Query strings. As in a body, a field that the route does not know is refused by name.

use std::{fmt::Display, str::FromStr};

use coppice_proto::{Result, api::Map};

use crate::service::{Paging, invalid};

/// The parameters that have not been consumed yet.
pub struct QueryParams(Vec<(String, String)>);

pub trait FromQuery: Sized {
    fn take(fields: &mut QueryParams) -> Result<Self>;
}

pub fn parse<Q: FromQuery>(query: &str) -> Result<Q> {
    let mut fields = QueryParams::parse(query)?;
    let parsed = Q::take(&mut fields)?;
    fields.refuse_unknown().map(|()| parsed)
}

impl QueryParams {
    fn parse(query: &str) -> Result<Self> {
        // The parser would replace invalid bytes, and the altered path would name a different file.
        if percent_encoding::percent_decode_str(query).decode_utf8().is_err() {
            return Err(invalid("the query is not UTF-8"));
        }
        Ok(Self(url::form_urlencoded::parse(query.as_bytes()).into_owned().collect()))
    }

    fn refuse_unknown(self) -> Result<()> {
        match self.0.first() {
            Some((name, _)) => Err(invalid(format!("this route has no query parameter `{name}`"))),
            None => Ok(()),
        }
    }

    pub fn optional<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>> {
        match &self.all(name)[..] {
            [] => Ok(None),
            [value] => {
                value.parse().map(Some).map_err(|error| invalid(format!("`{name}`: {error}")))
            }
            _ => Err(invalid(format!("`{name}` is given more than once"))),
        }
    }

    /// Every `label=NAME=VALUE`.
    pub fn labels(&mut self) -> Result<Map> {
        let mut labels = Map::new();
        for label in self.all("label") {
            let (name, value) = label
                .split_once('=')
                .ok_or_else(|| invalid(format!("`label` is {label:?}, but must be NAME=VALUE")))?;
            // Keeping either one would select, and perhaps delete, more than all of them do.
            if labels.insert(name.into(), value.into()).is_some_and(|other| other != value) {
                return Err(invalid(format!(
                    "`label` gives {name:?} two values, so nothing matches"
                )));
            }
        }
        Ok(labels)
    }

    pub fn all(&mut self, name: &str) -> Vec<String> {
        self.0.extract_if(.., |(field, _)| field == name).map(|(_, value)| value).collect()
    }
}

impl FromQuery for () {
    fn take(_: &mut QueryParams) -> Result<Self> {
        Ok(())
    }
}

impl<A: FromQuery, B: FromQuery> FromQuery for (A, B) {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok((A::take(fields)?, B::take(fields)?))
    }
}

impl FromQuery for Paging {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self { limit: fields.optional("limit")?, cursor: fields.optional("cursor")? })
    }
}
