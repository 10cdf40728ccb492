//! A recording's timeline, as text or as JSON lines.

use std::io::Write;

use serde_json::json;

use crate::error::Result;
use crate::recording::{Change, ImageInfo, Recording, Transition};
use crate::report::render::json::{self, Shown};
use crate::{text, units};

pub(crate) fn write(recording: &Recording, as_json: bool, out: &mut dyn Write) -> Result<()> {
    if as_json {
        return recording.timeline().iter().try_for_each(|entry| json::write_line(out, &object(entry)));
    }
    writeln!(out, "{:>12}  VCPU  CHANGE", "TIME")?;
    for Transition { time_ns, vcpu, change } in recording.timeline() {
        let what = match change {
            Change::Switch { task: Some(task), space } => format!("run     {task}, in {space}"),
            Change::Switch { task: None, space } => format!("run     in {space}"),
            Change::Load(image) => format!("load    {} at {}, {}", image.name, image.base, units::size(image.size)),
            Change::Unload(image) => format!("unload  {}", image.name),
        };
        writeln!(out, "{:>12}  {vcpu:>4}  {}", units::seconds(*time_ns, 6), text::printable(&what))?;
    }
    Ok(())
}

fn object(entry: &Transition) -> serde_json::Value {
    let change = match &entry.change {
        Change::Switch { task: None, space } => json!({"change": "switch", "space": Shown(space)}),
        Change::Switch { task: Some(task), space } => {
            json!({"change": "switch", "space": Shown(space), "pid": task.pid, "tid": task.tid, "comm": task.comm})
        }
        Change::Load(image) => image_change("load", image),
        Change::Unload(image) => image_change("unload", image),
    };
    json::joined(json!({"time_ns": entry.time_ns, "vcpu": entry.vcpu}), change)
}

fn image_change(change: &str, image: &ImageInfo) -> serde_json::Value {
    json!({"change": change, "name": image.name, "base": Shown(image.base), "size": image.size})
}
