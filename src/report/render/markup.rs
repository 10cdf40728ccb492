//! Untrusted text in SVG and HTML.

use crate::text;

/// `text` as the content of an element. It is not safe within an attribute.
pub(in crate::report) fn escape(text: &str) -> String {
    let text = text::printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
