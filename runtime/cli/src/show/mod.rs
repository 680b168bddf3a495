//! Counters as text. Clients choose their names, so those stay plain text in every form.

mod tables;

pub(crate) use tables::{is_heading, tables};

use verbring::Stats;

/// `text` on one line, with all that is not visible spelled out.
pub(crate) fn plain(text: &str) -> String {
    text.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}

/// In ASCII, since JSON lets through some characters that terminals obey.
pub(crate) fn json(stats: &Stats) -> String {
    let json = serde_json::to_string(stats).expect("counters are plain data");
    let ascii = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(ascii).collect::<String>() + "\n"
}
