//! What the page says of the recording as a whole.

use serde_json::{Value, json};

use crate::error::Result;
use crate::recording::Recording;
use crate::report::info::{self, crash};
use crate::text;

pub(super) fn start(recording: &Recording) -> Result<Value> {
    let accounts = recording.accounts().iter().map(|it| {
        let counts = [it.sites, it.armed, it.hits, it.recorded, it.filtered, it.evicted, it.dropped];
        json!([it.name, it.module, it.mechanism, counts, info::summary::state(it)])
    });
    let mut crash = Vec::new();
    crash::write(recording, None, &mut crash)?;
    Ok(json!({
        "name": text::file_name(&recording.name),
        "ending": info::summary::ending(recording),
        "facts": info::facts(recording),
        "crash": String::from_utf8_lossy(&crash),
        "accounts": Value::from_iter(accounts),
        "notes": recording.notes(),
        "recorded": recording.record_count(),
        "isCut": !recording.is_closed(),
    }))
}

/// What is known only once the rest is written. `passing` records have passed the filter.
pub(super) fn end(recording: &Recording, passing: u64) -> Value {
    let stopped = recording.accounts().iter().filter(|it| it.reached_max_hits || it.was_disabled).count() as u64;
    let stopped = (stopped > 0)
        .then(|| format!("{} did not trace the whole run; the summary says which", text::count(stopped, "probe")));
    let warnings = recording.warnings().iter().cloned().chain(stopped).chain(recording.caveats());
    json!({"passing": passing, "warnings": Value::from_iter(warnings)})
}
