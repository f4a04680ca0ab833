//! Cuts a statement into words, which keep their quotes.

/// The text up to the first blank, and the rest.
pub fn first(text: &str) -> (&str, &str) {
    let text = text.trim_ascii();
    let (first, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (first, rest.trim_ascii_start())
}

/// The first word, in which blanks may be quoted or escaped, and the rest.
pub fn next(text: &str, escape: char) -> Option<(&str, &str)> {
    let text = text.trim_ascii_start();
    let (mut characters, mut quote) = (text.char_indices(), None);
    while let Some((at, character)) = characters.next() {
        match (character, quote) {
            (' ' | '\t', None) => return Some((&text[..at], text[at..].trim_ascii_start())),
            ('"' | '\'', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            _ if character == escape && quote != Some('\'') => _ = characters.next(),
            _ => {}
        }
    }
    (!text.is_empty()).then_some((text, ""))
}

pub fn split(mut text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    while let Some((word, rest)) = next(text, escape) {
        words.push(word);
        text = rest;
    }
    words
}

/// What opens a heredoc: `<<EOF`, `<<-EOF`, `<<"EOF"` or `<< EOF`.
pub struct Marker {
    /// The marker as written, in one word or two.
    pub words: Vec<String>,
    pub name: String,
    pub strips_tabs: bool,
    /// Variables in the body stay as they are.
    pub is_quoted: bool,
}

pub fn markers(text: &str) -> Vec<Marker> {
    let (mut markers, mut in_arithmetic) = (Vec::new(), false);
    let mut words = split(text, '\\').into_iter();
    while let Some(word) = words.next() {
        if word.starts_with('#') {
            break;
        }
        // `$(( 1 << 4 ))` opens none.
        in_arithmetic = (in_arithmetic || word.contains("((")) && !word.contains("))");
        let opened = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<");
        let Some(after) = opened.filter(|it| !in_arithmetic && !it.contains('<')) else { continue };
        let mut written = vec![word.to_owned()];
        let mut name = after.strip_prefix('-').unwrap_or(after);
        if name.is_empty() {
            name = words.next().unwrap_or_default();
            written.push(name.into());
        }
        let name = name.split(['>', '|', ';', '&', ')']).next().unwrap_or_default();
        let bare = name.replace(['"', '\'', '\\'], "");
        if !bare.is_empty() {
            let (strips_tabs, is_quoted) = (after.starts_with('-'), bare != name);
            markers.push(Marker { words: written, name: bare, strips_tabs, is_quoted });
        }
    }
    markers
}

/// The text on one line, without the user, password and query of any URL in it.
pub fn without_credentials(text: &str) -> String {
    let redact = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let address = format!("{}{path}", authority.rsplit('@').next().unwrap_or(authority));
        match address.split_once('?') {
            Some((address, _)) => format!("{scheme}://{address}?…"),
            None => format!("{scheme}://{address}"),
        }
    };
    Vec::from_iter(text.split_whitespace().map(redact)).join(" ")
}
