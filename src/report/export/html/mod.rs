//! One page that works offline: the files beside this one, and then the recording as JSON.
//!
//! The recording comes in parts, which `model.js` takes in as the browser reaches them, so the first rows show at once.

mod parts;
mod pictures;
mod records;
mod sources;
mod spans;
mod summary;
mod values;
mod vocabulary;

use std::io::Write;

use self::parts::Parts;
use self::vocabulary::Vocabulary;
use crate::error::Result;
use crate::recording::Recording;
use crate::report::Filter;
use crate::report::filter::Matcher;

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
/// Each uses only those before it.
const SCRIPTS: &[&str] = &[
    include_str!("language/parse.js"),
    include_str!("language/evaluate.js"),
    include_str!("language/names.js"),
    include_str!("language/compile.js"),
    include_str!("model.js"),
    include_str!("filter.js"),
    include_str!("widgets.js"),
    include_str!("list.js"),
    include_str!("views/detail.js"),
    include_str!("views/records.js"),
    include_str!("views/calls.js"),
    include_str!("views/timeline.js"),
    include_str!("views/flames.js"),
    include_str!("views/graphs.js"),
    include_str!("views/values.js"),
    include_str!("views/summary.js"),
    include_str!("main.js"),
];

/// Returns how many records the page holds.
pub(super) fn write(recording: &Recording, filter: &Filter, out: &mut dyn Write) -> Result<u64> {
    let (matcher, vocabulary) = (Matcher::new(recording, filter)?, Vocabulary::new(&recording.catalog));
    let page = PAGE.replace("<style></style>", &format!("<style>\n{STYLE}</style>"));
    let (before, after) = page.split_once("</body>").unwrap_or((&page, ""));
    write!(out, "{before}<script>\n'use strict';\n{}</script>\n", SCRIPTS.join("\n"))?;
    let mut parts = Parts(out);
    parts.write("summary", &summary::start(recording)?)?;
    parts.write("vocabulary", &vocabulary.to_json())?;
    let held = records::write(recording, &matcher, &vocabulary, &mut parts)?;
    let passing = spans::write(recording, filter, &held, &mut parts)?;
    pictures::write_flames(recording, &matcher, &held, &mut parts)?;
    pictures::write_graphs(recording, filter, &mut parts)?;
    parts.write("end", &summary::end(recording, passing))?;
    write!(out, "</body>{after}")?;
    Ok(held.len() as u64)
}
