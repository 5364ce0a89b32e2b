//! What the command prints, as text or as one JSON object.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Error, Result};
use serde::Serialize;

/// Standard output, in the form that was asked for.
#[derive(Debug)]
pub struct Output {
    json: bool,
    wrote_object: Cell<bool>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        let wrote_object = Cell::new(false);
        Self { json, wrote_object }
    }

    /// Prints a line, unless JSON was asked for.
    pub fn line(&self, text: impl Display) -> Result<()> {
        if self.json {
            return Ok(());
        }
        print(printable(&text.to_string()).trim_end())
    }

    /// Prints the result, if JSON was asked for.
    pub fn object(&self, object: &impl Serialize) -> Result<()> {
        if !self.json {
            return Ok(());
        }
        self.wrote_object.set(true);
        print(&serde_json::to_string_pretty(object)?)
    }

    /// Tells of the failure that ends the run.
    pub fn failure(&self, error: &Error) {
        let message = one_line(error);
        remark(format_args!("error: {message}"));
        if !self.wrote_object.get() {
            _ = self.object(&serde_json::json!({ "ok": false, "error": message }));
        }
    }
}

/// A reader that has left is no failure: the run goes on, so that its exit status stays true.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints a line on standard error.
pub fn remark(text: impl Display) {
    _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// An error and its causes.
pub fn one_line(error: &Error) -> String {
    let text = format!("{error:#}");
    text.lines().map(str::trim).collect::<Vec<_>>().join(" ")
}

/// Escapes what a terminal would obey instead of showing.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// A size in the largest unit that it fills, with decimals only where it is not whole.
pub fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        None => format!("{bytes} B"),
        Some((shift, unit)) if bytes.trailing_zeros() >= shift => {
            format!("{} {unit}", bytes >> shift)
        }
        Some((shift, unit)) => format!("{:.2} {unit}", bytes as f64 / (1u64 << shift) as f64),
    }
}
