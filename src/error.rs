//! The crate's one error type.

use std::fmt::{self, Display};

/// Why something failed, in words that name the cause and, where there is one, the fix.
#[derive(Debug, Clone)]
pub struct Error {
    message: String,
    broken_pipe: bool,
}

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), broken_pipe: false }
    }

    /// The same, followed by what to do about it.
    pub(crate) fn with_fix(self, fix: &str) -> Self {
        Self { message: format!("{}; {fix}", self.message), ..self }
    }

    /// Whether the reader of the output went away, as `head` does.
    pub fn is_broken_pipe(&self) -> bool {
        self.broken_pipe
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self { message: error.to_string(), broken_pipe: error.kind() == std::io::ErrorKind::BrokenPipe }
    }
}

/// Puts what was being attempted in front of a lower-level cause.
pub(crate) trait Context<T> {
    fn context(self, attempt: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, attempt: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(format!("{attempt}: {cause}")))
    }
}

/// Returns an [`Error`] with a formatted message.
macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::error::Error::new(format!($($message)*))) };
}
pub(crate) use bail;
