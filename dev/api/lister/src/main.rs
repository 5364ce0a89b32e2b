//! Prints a crate's public items from rustdoc's JSON, shortened so that a person can read them.
//! bindgen's output is left out, since it is compared where it is kept.
#![forbid(unsafe_code)]

use std::collections::HashSet;
use std::error::Error;
use std::{env, fs};

use public_api::tokens::Token;
use public_api::{Builder, PublicItem};
use serde_json::Value;

/// Traits that the compiler implements and that say little to a user.
const UNLISTED: [&str; 5] = [
    "Freeze",
    "RefUnwindSafe",
    "StructuralPartialEq",
    "UnsafeUnpin",
    "UnwindSafe",
];

fn main() -> Result<(), Box<dyn Error>> {
    let json = env::args().nth(1).ok_or("usage: list-public-api JSON")?;
    let api = Builder::from_rustdoc_json(&json)
        .omit_blanket_impls(true)
        .include_function_parameter_names(true)
        .build()?;

    let krate: Value = serde_json::from_slice(&fs::read(&json)?)?;
    let mut generated = HashSet::new();
    let mut trait_impls = HashSet::new();
    let mut traits = Traits::default();
    for item in api.items() {
        let described = &krate["index"][item.id().0.to_string()];
        let file = &described["span"]["filename"];
        let is_unlisted = |file: &str| file.contains("generated") || file.ends_with("manual.rs");
        if file.as_str().is_some_and(is_unlisted)
            || item.parent_id().is_some_and(|id| generated.contains(&id))
        {
            generated.insert(item.id());
            continue;
        }
        let line = with_defaults(without_modules(item), &described["inner"]);
        if let Some((name, target)) = trait_impl(&line) {
            trait_impls.insert(item.id());
            if !UNLISTED.contains(&name.trim_start_matches('!')) {
                traits.add(name, target);
            }
        } else if item.parent_id().is_some_and(|id| trait_impls.contains(&id)) {
            // A trait fixes its methods, but not its associated types.
            if has_kind(item, &["type"]) {
                traits.print();
                println!("        {line}");
            }
        } else {
            traits.print();
            if has_kind(item, &["mod", "struct", "enum", "union", "trait"]) {
                println!("\n{line}");
            } else {
                println!("    {line}");
            }
        }
    }
    traits.print();
    Ok(())
}

/// A run of traits that one type implements on the same terms, which takes one line.
#[derive(Default)]
struct Traits {
    names: Vec<String>,
    target: (String, String),
}

impl Traits {
    fn add(&mut self, name: &str, (head, tail): (&str, &str)) {
        let target = (head.to_owned(), tail.to_owned());
        if target != self.target {
            self.print();
            self.target = target;
        }
        self.names.push(name.to_owned());
    }

    fn print(&mut self) {
        if !self.names.is_empty() {
            let (head, tail) = &self.target;
            println!("    {head} {} for {tail}", self.names.join(" + "));
            self.names.clear();
        }
    }
}

/// Splits `impl<T> Trait for Type` into the trait and what stands on each side of it.
fn trait_impl(line: &str) -> Option<(&str, (&str, &str))> {
    let start = line.find("impl").filter(|_| !line.contains("pub "))?;
    let (before, tail) = line.split_once(" for ")?;
    let mut depth = 0;
    let (end, _) = before.match_indices(['<', '>', ' ']).find(|&(at, mark)| {
        match mark {
            "<" => depth += 1,
            ">" if !before[..at].ends_with('-') => depth -= 1,
            _ => {}
        }
        at > start && depth == 0 && mark == " "
    })?;
    Some((&before[end + 1..], (&before[..end], tail)))
}

/// Adds the defaults of a type's parameters, which public-api leaves out.
fn with_defaults(mut line: String, inner: &Value) -> String {
    for kind in ["struct", "enum", "trait", "type_alias"] {
        let parameters = inner[kind]["generics"]["params"].as_array();
        for parameter in parameters.into_iter().flatten() {
            let default = &parameter["kind"]["type"]["default"]["resolved_path"]["path"];
            if let (Some(name), Some(default)) = (parameter["name"].as_str(), default.as_str()) {
                line += &format!(" [{name} = {default}]");
            }
        }
    }
    line
}

fn has_kind(item: &PublicItem, kinds: &[&str]) -> bool {
    item.tokens()
        .any(|token| matches!(token, Token::Kind(kind) if kinds.contains(&kind.as_str())))
}

/// Drops the modules of the standard library and of the crate itself from every path but the
/// item's own, where only the crate's name goes. Other crates' paths stay whole.
fn without_modules(item: &PublicItem) -> String {
    let tokens: Vec<_> = item.tokens().collect();
    let mut keep_modules = !tokens
        .iter()
        .take_while(|token| !token.text().starts_with("pub"))
        .any(|token| token.text() == "impl");
    let mut line = String::new();
    let mut rest = &tokens[..];
    while let [first, after @ ..] = rest {
        let ours = first.text().starts_with("cuda_pinned");
        let standard = ["core", "alloc", "std"].contains(&first.text());
        if !line.ends_with("::") && (ours || standard) && starts_with_module(rest) {
            rest = &rest[2..];
            let outermost = rest[0].text();
            while !keep_modules && starts_with_module(rest) {
                rest = &rest[2..];
                // `io::Error` and `fmt::Error` must not pass for the crate's own `Error`.
                if standard && rest[0].text() == "Error" {
                    line += &format!("std::{outermost}::");
                }
            }
            keep_modules = false;
        } else {
            line += first.text();
            // public-api leaves out the colon of a bound on an associated type.
            if let (Token::Identifier(_), Some(Token::Identifier(_) | Token::Type(_))) =
                (first, after.first())
            {
                line += ": ";
            }
            rest = after;
        }
    }
    line
}

fn starts_with_module(tokens: &[&Token]) -> bool {
    matches!(tokens, [name, colons, _, ..]
        if colons.text() == "::" && name.text().starts_with(char::is_lowercase))
}
