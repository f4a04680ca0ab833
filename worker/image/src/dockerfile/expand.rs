//! Quotes, escapes and variables.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

use regex::NoExpand;

use super::CostMeter;
use crate::{
    Error, Result,
    error::invalid,
    limits::{EXPANSION_DEPTH, PATTERN_BYTES, VALUE_BYTES},
};

type Input<'a> = Peekable<Chars<'a>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Escapes {
    Remove,
    /// A pattern needs them, to tell `\*` from `*`.
    Keep,
}

#[derive(Clone, Copy)]
pub struct Expander<'a> {
    /// The maps to look a variable up in. The first that has it wins.
    pub variables: [&'a BTreeMap<String, String>; 2],
    pub escape: char,
    /// Whether the words were never written in a Dockerfile, and so have no quotes or escapes.
    pub is_literal: bool,
    pub cost: &'a CostMeter,
}

impl Expander<'_> {
    /// Expands variables, and takes away quotes and escapes.
    pub fn word(&self, word: &str) -> Result<String> {
        if self.is_literal { Ok(word.into()) } else { self.value(word) }
    }

    /// Expands the value of an `ENV`, which may refer to variables even among literal words.
    pub fn value(&self, value: &str) -> Result<String> {
        Ok(self.until(&mut value.chars().peekable(), &[], Escapes::Remove, 0)?.0)
    }

    /// Expands variables in a heredoc's body, where quotes are plain text.
    pub fn body(&self, body: &str) -> Result<String> {
        let (mut input, mut out) = (body.chars().peekable(), String::new());
        while let Some(character) = input.next() {
            match character {
                '$' => self.variable(&mut input, &mut out, 0)?,
                '\\' => out.push(input.next_if(|it| "$\\".contains(*it)).unwrap_or('\\')),
                plain => out.push(plain),
            }
        }
        Ok(out)
    }

    /// Expands input up to one of `ends`, and returns the text and the end that it met. With no
    /// `ends`, it reads all the input.
    fn until(
        &self,
        input: &mut Input,
        ends: &[char],
        escapes: Escapes,
        depth: usize,
    ) -> Result<(String, char)> {
        let (mut out, mut quote) = (String::new(), None);
        while let Some(character) = input.next() {
            match (character, quote) {
                _ if quote == Some(character) => quote = None,
                (_, Some('\'')) => out.push(character),
                (_, None) if ends.contains(&character) => return Ok((out, character)),
                ('$', _) => self.variable(input, &mut out, depth)?,
                _ if self.is_literal => out.push(character),
                ('"' | '\'', None) => quote = Some(character),
                _ if character == self.escape && escapes == Escapes::Keep => {
                    out.push('\\');
                    out.extend(input.next());
                }
                (_, None) if character == self.escape => out.extend(input.next()),
                _ if character == self.escape => {
                    let escaped = input.next_if(|&it| it == '"' || it == '$' || it == character);
                    out.push(escaped.unwrap_or(character));
                }
                _ => out.push(character),
            }
        }
        match quote.or(ends.first().copied()) {
            Some(end) => Err(invalid!("a closing {end} is missing")),
            None => Ok((out, ' ')),
        }
    }

    /// Reads what follows a `$`.
    fn variable(&self, input: &mut Input, out: &mut String, depth: usize) -> Result<()> {
        let is_braced = input.next_if_eq(&'{').is_some();
        let in_name = |it: &char| it.is_alphanumeric() || *it == '_';
        let name: String = std::iter::from_fn(|| input.next_if(in_name)).collect();
        let value = self.variables.iter().find_map(|it| it.get(&name)).map(String::as_str);
        self.cost.spend_retained(value.map_or(0, str::len))?;
        match (is_braced, name.is_empty()) {
            (false, true) => out.push('$'),
            (false, false) => out.extend(value),
            (true, true) => return Err(invalid!("`${{` needs a variable's name after it")),
            (true, false) => out.push_str(&self.modified(input, &name, value, depth + 1)?),
        }
        if out.len() > VALUE_BYTES {
            return Err(Error::TooLarge(format!("a value exceeds {} KiB", VALUE_BYTES >> 10)));
        }
        Ok(())
    }

    /// Reads what follows `${NAME`.
    fn modified(
        &self,
        input: &mut Input,
        name: &str,
        value: Option<&str>,
        depth: usize,
    ) -> Result<String> {
        if depth > EXPANSION_DEPTH {
            return Err(invalid!("variables nest more than {EXPANSION_DEPTH} deep"));
        }
        let text = value.unwrap_or_default();
        let has_colon = input.next_if_eq(&':').is_some();
        let is_set = if has_colon { !text.is_empty() } else { value.is_some() };
        let operator = input.next().ok_or_else(|| invalid!("a closing }} is missing"))?;
        let is_doubled = "#%/".contains(operator) && input.next_if_eq(&operator).is_some();
        let escapes = if "#%/".contains(operator) { Escapes::Keep } else { Escapes::Remove };
        let mut operand = |ends| self.until(input, ends, escapes, depth);
        Ok(match (operator, has_colon) {
            ('}', false) => text.into(),
            ('-' | '+' | '?', _) => match (operator, is_set, operand(&['}'])?.0) {
                ('-', false, word) | ('+', true, word) => word,
                ('?', false, why) => return Err(invalid!("`{name:.80}` is not set: {why:.200}")),
                _ => text.into(),
            },
            ('#' | '%', false) => {
                self.trim(text, &operand(&['}'])?.0, operator, is_doubled)?.into()
            }
            ('/', false) => {
                let (old, end) = operand(&['}', '/'])?;
                let new = if end == '/' { operand(&['}'])?.0 } else { String::new() };
                let old = self.cost.compile_regex(&to_regex(&old, ".*")?, text)?;
                let count = if is_doubled { old.find_iter(text).count().max(1) } else { 1 };
                self.cost.spend_retained(count.saturating_mul(new.len()))?;
                old.replacen(text, count, NoExpand(&new)).into_owned()
            }
            _ => return Err(invalid!("`${{{name:.80}…}}` has a modifier that is not supported")),
        })
    }

    /// Takes the shortest or longest match off the start (`#`) or the end (`%`).
    fn trim<'t>(&self, text: &'t str, pattern: &str, side: char, longest: bool) -> Result<&'t str> {
        let (cut, rest) = if longest { (".*", ".*?") } else { (".*?", ".*") };
        let cut = to_regex(pattern, cut)?;
        let whole = if side == '#' { format!("^{cut}(.*)$") } else { format!("^({rest}){cut}$") };
        let found = self.cost.compile_regex(&whole, text)?.captures(text);
        Ok(found.and_then(|found| found.get(1)).map_or(text, |rest| rest.as_str()))
    }
}

/// Translates an expansion's pattern, with `star` for each `*`. Brackets are plain text in one.
fn to_regex(pattern: &str, star: &str) -> Result<String> {
    if pattern.len() > PATTERN_BYTES {
        return Err(invalid!("the pattern `{pattern:.40}…` is longer than {PATTERN_BYTES} bytes"));
    }
    let (mut translated, mut characters) = (String::new(), pattern.chars());
    while let Some(character) = characters.next() {
        match character {
            '*' => translated.push_str(star),
            '?' => translated.push('.'),
            _ => {
                let escaped = if character == '\\' { characters.next() } else { None };
                translated.push_str(&regex::escape(&escaped.unwrap_or(character).to_string()));
            }
        }
    }
    Ok(translated)
}
