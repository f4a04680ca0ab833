//! Keeps replies small, since all that a tool returns takes room in a model's context.

/// How much of a command's output, a file, a patch or a list one reply holds.
pub const CONTENT_BYTES: usize = 16 << 10;

/// Cuts `text` to `limit` bytes, and says so.
pub fn cut(text: &str, limit: usize) -> String {
    match text.split_at(text.floor_char_boundary(limit)) {
        (all, "") => all.to_owned(),
        (start, rest) => format!("{start}[… {} more bytes]", rest.len()),
    }
}

/// Escapes control characters, so that a name cannot pass for several lines of a list.
pub fn one_line(text: &str, limit: usize) -> String {
    let mut line = String::new();
    for character in cut(text, limit).chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// Joins as many lines as fit in a reply, and adds the note `if_cut` unless that is the whole list.
/// `has_more` says that the list goes on after these lines.
pub fn list(lines: impl IntoIterator<Item = String>, has_more: bool, if_cut: &str) -> String {
    let (mut text, mut shown, mut is_cut) = (String::new(), 0, has_more);
    for line in lines {
        if text.len() + line.len() >= CONTENT_BYTES {
            is_cut = true;
            break;
        }
        text += &line;
        text.push('\n');
        shown += 1;
    }
    if is_cut {
        text += &format!("[Cut after {shown} lines. {if_cut}]\n");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_keeps_whole_characters_and_counts_the_rest() {
        assert_eq!(cut("aé", 3), "aé");
        assert_eq!(cut("aéb", 2), "a[… 3 more bytes]");
        assert_eq!(one_line("a\nb\x1b", 10), r"a\nb\u{1b}");
    }

    #[test]
    fn a_list_says_when_it_is_not_whole() {
        let lines = |count| vec!["x".repeat(1023); count];
        assert!(!list(lines(16), false, "Narrow it.").contains("Cut"));
        assert!(list(lines(17), false, "Narrow it.").ends_with("16 lines. Narrow it.]\n"));
        assert!(list(lines(2), true, "Narrow it.").ends_with("2 lines. Narrow it.]\n"));
    }
}
