//! `guestflow graph`.

use std::path::PathBuf;

use clap::ValueEnum;

use super::filters::Filters;
use crate::error::{Error, Result};
use crate::files;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The recording
    #[arg(value_name = "REC")]
    recording: PathBuf,
    /// The function's name or address
    #[arg(long, value_name = "F")]
    function: String,
    /// What to write [default: the extension of OUT, else dot]
    #[arg(long)]
    format: Option<Format>,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    #[command(flatten)]
    filters: Filters,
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
        files::keep_input(&self.recording, &self.output)?;
        let graph = super::open(&self.recording)?.flow_graph(&self.function, &self.filters.into())?;
        files::write_whole(&self.output, |out| match format {
            Format::Dot => graph.write_dot(out),
            Format::Svg => graph.write_svg(out),
        })?;
        Ok(0)
    }
}
