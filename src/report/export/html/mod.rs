//! One page that works offline: the files beside this one, with the recording as JSON.

mod data;

use std::io::Write;

use crate::error::Result;
use crate::recording::Recording;
use crate::report::Filter;
use crate::report::render::json;

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
/// Each uses only those before it.
const SCRIPTS: [&str; 9] = [
    include_str!("model.js"),
    include_str!("widgets.js"),
    include_str!("detail.js"),
    include_str!("records.js"),
    include_str!("calls.js"),
    include_str!("timeline.js"),
    include_str!("pictures.js"),
    include_str!("summary.js"),
    include_str!("main.js"),
];

/// Returns how many records the page holds.
pub(super) fn write(recording: &Recording, filter: &Filter, out: &mut dyn Write) -> Result<u64> {
    let data = data::Page::gather(recording, filter)?;
    let page = PAGE.replace("<style></style>", &format!("<style>\n{STYLE}</style>"));
    let (before, after) = page.split_once("</body>").unwrap_or((&page, ""));
    write!(out, r#"{before}<script id="data" type="application/json">"#)?;
    // Only a `<` could end the element, and it occurs only within strings.
    for (index, part) in json::to_bytes(&data)?.split(|byte| *byte == b'<').enumerate() {
        out.write_all(if index > 0 { br"\u003c" } else { b"" })?;
        out.write_all(part)?;
    }
    write!(out, "</script>\n<script>\n'use strict';\n{}</script>\n</body>{after}", SCRIPTS.join("\n"))?;
    Ok(data.rows.len() as u64)
}
