//! `guestflow export`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use super::choice::one_of;
use super::filters::{Input, explain_if_unmatched};
use super::{open, print};
use crate::error::{Result, bail};
use crate::report::{Format, Weight};
use crate::{files, text};

const WEIGHTS: &[(&str, Weight)] = &[
    ("samples", Weight::Samples),
    ("stacks", Weight::Stacks),
    ("net", Weight::Net),
    ("calls", Weight::Calls),
    ("hits", Weight::Hits),
];

const EXAMPLES: &str = "Examples:
  guestflow export trace.gflow -o trace.html
  guestflow export trace.gflow -o trace.pftrace --vcpu 0
  guestflow export trace.gflow -o flames.svg --weight net
  guestflow export trace.gflow -o coverage.info
  guestflow export trace.gflow -o bundle --format lldb --compact
  guestflow export trace.gflow -o - --format folded";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[arg(long, help = format!("{} [default: by the extension of OUT]", Format::choices()))]
    format: Option<Format>,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// What folded and flamegraph add up [default: the first that there are records for]
    #[arg(long, ignore_case = true, value_parser = one_of(WEIGHTS))]
    weight: Option<Weight>,
    /// With --format lldb: put only the code that ran in the bundle
    #[arg(long)]
    compact: bool,
    #[command(flatten)]
    input: Input,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let format = self.format.map_or_else(|| Format::of_path(&self.output), Ok)?;
        let format = match format {
            Format::Lldb if self.compact => Format::CompactLldb,
            _ if self.compact => bail!("--compact is for --format lldb; leave it out"),
            format => format,
        };
        let to_stdout = self.output.as_os_str() == "-";
        let is_profile = matches!(format, Format::Folded | Format::Flamegraph);
        if to_stdout && !format.is_text() && io::stdout().is_terminal() {
            bail!("this format is not text; name a file with -o");
        } else if self.weight.is_some() && !is_profile {
            bail!("--weight is for the formats folded and flamegraph");
        }
        // Records made from a branch trace are in a temporary file, so the export's own check would miss this input.
        files::keep_input(&self.input.recording, &self.output)?;
        let open = match format {
            Format::Lcov => open::for_calls,
            Format::Html | Format::Perfetto | Format::Folded | Format::Flamegraph => open::for_records,
            _ => open::whole,
        };
        let (recording, filter) = (open(&self.input.recording)?, self.input.filters.into());
        let (records, what) = if is_profile {
            let is_drawn = format == Format::Flamegraph && self.weight.is_none();
            let profile =
                if is_drawn { recording.profile_to_draw(&filter) } else { recording.profile(&filter, self.weight) }?;
            files::write_whole(&self.output, |out| profile.write(format, out))?;
            let records = text::count(profile.records, "record");
            (profile.records, format!("a profile of {records}, by {},", profile.weight().meaning()))
        } else {
            let records = recording.export(&filter, format, &self.output)?;
            let what = match format {
                Format::Lcov => "the counts of lines and functions".into(),
                Format::Html if records < recording.count(&filter)? => {
                    format!("the first {records} records, which is all that a page holds,")
                }
                _ if format.is_branch_trace() => text::count(records, "instruction"),
                _ => text::count(records, "record"),
            };
            (records, what)
        };
        // Coverage has hits without records.
        if records == 0 && (format != Format::Lcov || !recording.has_counted_hits(&filter)?) {
            explain_if_unmatched(&recording, &filter)?;
        }
        if !to_stdout {
            print::say(&format!("wrote {what} to {}", self.output.display()));
        }
        Ok(0)
    }
}
