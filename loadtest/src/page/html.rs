//! Markup. Whatever is passed as text is escaped here, and only constants are written raw.

use std::fmt::Display;

#[derive(Default)]
pub struct Html(pub String);

pub fn escape(text: impl Display) -> String {
    let mut escaped = String::new();
    for letter in text.to_string().chars() {
        match letter {
            '&' | '<' | '>' | '"' | '\'' => escaped += &format!("&#{};", u32::from(letter)),
            '\n' | '\t' => escaped.push(letter),
            // Control characters and bidirectional marks must not hide or reorder the text around
            // them.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => escaped.push('\u{fffd}'),
            _ if letter.is_control() => escaped.push('\u{fffd}'),
            _ => escaped.push(letter),
        }
    }
    escaped
}

impl Html {
    /// `tag` is an element's name, with any attributes after it.
    pub fn within(&mut self, tag: &'static str, content: impl FnOnce(&mut Self)) {
        self.0 += &format!("<{tag}>");
        content(self);
        self.0 += &format!("</{}>", tag.split(' ').next().unwrap_or(tag));
    }

    pub fn text(&mut self, tag: &'static str, text: impl Display) {
        self.within(tag, |html| html.words(text));
    }

    pub fn words(&mut self, text: impl Display) {
        self.0 += &escape(text);
    }

    pub fn note(&mut self, text: impl Display) {
        self.text("p class=faint", text);
    }

    /// Writes a table. Each row is marked as good (`Some(true)`), bad or neutral.
    pub fn table<const N: usize>(
        &mut self,
        tag: &'static str,
        header: [&str; N],
        rows: impl IntoIterator<Item = (Option<bool>, [String; N])>,
    ) {
        let content = |html: &mut Self| {
            html.within("tr", |html| header.iter().for_each(|cell| html.text("th", cell)));
            for (is_good, cells) in rows {
                let tag =
                    is_good.map_or("tr", |it| if it { "tr class=good" } else { "tr class=bad" });
                html.within(tag, |html| cells.iter().for_each(|cell| html.text("td", cell)));
            }
        };
        self.within("div class=scroll", |html| html.within(tag, content));
    }

    pub fn facts(&mut self, facts: impl IntoIterator<Item = (&'static str, String)>) {
        self.within("dl", |html| {
            for (name, value) in facts {
                html.text("dt", name);
                html.text("dd", value);
            }
        });
    }
}
