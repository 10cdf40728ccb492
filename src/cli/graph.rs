//! `guestflow graph`.

use std::path::PathBuf;

use clap::ValueEnum;

use super::filters::{Input, explain_if_unmatched};
use super::open;
use crate::error::{Error, Result};
use crate::files;

const EXAMPLES: &str = "Examples:
  guestflow graph trace.gflow --function parse -o parse.svg
  guestflow graph trace.gflow --function parse.c:42 | dot -Tpdf > parse.pdf";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The function: a name, a glob that fits one, a C++ signature, an address or a file:line
    #[arg(long, value_name = "F")]
    function: String,
    /// What to write [default: the extension of OUT, else dot]
    #[arg(long)]
    format: Option<Format>,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    /// Draw every block whole; otherwise an SVG of over 40 blocks shows the shape of what ran
    #[arg(long)]
    all_blocks: bool,
    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    #[value(alias = "gv")]
    Dot,
    Svg,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let format = match (self.format, self.output.extension().map(|extension| extension.to_string_lossy())) {
            (Some(format), _) => format,
            (None, None) => Format::Dot,
            (None, Some(extension)) => Format::from_str(&extension, true)
                .map_err(|_| Error::new(format!("a graph cannot be `{extension}`; give --format dot or svg")))?,
        };
        files::keep_input(&self.input.recording, &self.output)?;
        let (recording, filter) = (open::for_calls(&self.input.recording)?, self.input.filters.into());
        let graph = recording.flow_graph(&self.function, &filter)?;
        if graph.counts().all(|(_, count)| count.unwrap_or(0) == 0) && !recording.has_counted_hits(&filter)? {
            explain_if_unmatched(&recording, &filter)?;
        }
        files::write_whole(&self.output, |out| match format {
            Format::Dot => graph.write_dot(out),
            Format::Svg if self.all_blocks => graph.write_svg(out),
            Format::Svg => graph.folded().write_svg(out),
        })?;
        Ok(0)
    }
}
