//! Targets: which hosts a piece of work, a grant or a rule is about.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use crate::names::shorten;
use crate::{Error, Result};

const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;
/// Plain names are looked up in a set, and do not count.
const MAX_PATTERNS: usize = 256;
const MAX_WORD_BYTES: usize = 512;

/// A host, as a target sees it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    /// In lower case.
    pub name: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub facts: &'a BTreeMap<String, String>,
    pub addresses: &'a [IpAddr],
    pub online: bool,
}

#[derive(Clone, Debug)]
pub enum Target {
    All,
    Names(BTreeSet<String>),
    NameGlob(WildMatch),
    Address(IpAddr),
    Network(IpNet),
    Label(String, WildMatch),
    Fact(String, WildMatch),
    Online(bool),
    Not(Box<Target>),
    And(Vec<Target>),
    Or(Vec<Target>),
}

impl Target {
    pub fn matches(&self, host: Candidate) -> bool {
        match self {
            Self::All => true,
            Self::Names(names) => names.contains(host.name),
            Self::NameGlob(glob) => glob.matches(host.name),
            Self::Address(address) => host.addresses.contains(address),
            Self::Network(network) => host.addresses.iter().any(|address| network.contains(address)),
            Self::Label(key, glob) => host.labels.get(key).is_some_and(|value| glob.matches(value)),
            Self::Fact(key, glob) => host.facts.get(key).is_some_and(|value| glob.matches(value)),
            Self::Online(online) => host.online == *online,
            Self::Not(target) => !target.matches(host),
            Self::And(targets) => targets.iter().all(|target| target.matches(host)),
            Self::Or(targets) => targets.iter().any(|target| target.matches(host)),
        }
    }

    /// Every term, without the operators between them.
    pub fn terms(&self) -> Vec<&Self> {
        match self {
            Self::Not(target) => target.terms(),
            Self::And(targets) | Self::Or(targets) => targets.iter().flat_map(Self::terms).collect(),
            term => vec![term],
        }
    }

    /// For a target that is about to be used or stored. What was stored earlier must still load.
    pub fn typed(text: &str) -> Result<Self> {
        let target: Self = text.parse()?;
        target.check_labels().map(|()| target)
    }

    /// A label that no host can have would exclude none, so a stray quotation mark or comma in one is refused.
    pub fn check_labels(&self) -> Result<()> {
        for term in self.terms() {
            let Self::Label(key, value) = term else { continue };
            let word = format!("{key}={value}");
            if let Some(stray) = word.chars().find(|c| !c.is_alphanumeric() && !"._-/:@+*?=".contains(*c)) {
                return Err(Error::invalid(format!(
                    "`{word}` in the target has {stray:?}, which no label can hold"
                )));
            }
        }
        Ok(())
    }

    /// A target that decides access. It may not use what a host reports, or a host could choose its own rules.
    pub fn for_access(text: &str) -> Result<Self> {
        let target: Self = text.parse()?;
        if target
            .terms()
            .iter()
            .all(|term| matches!(term, Self::All | Self::Names(_) | Self::NameGlob(_) | Self::Label(..)))
        {
            return Ok(target);
        }
        Err(Error::invalid("access depends on host names and labels alone, not on facts, addresses or `is:`"))
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().is_empty() {
            return Err(Error::invalid("the target is empty; `*` means every host"));
        }
        let parse = || {
            if text.len() > MAX_BYTES {
                return Err(format!("it is longer than {MAX_BYTES} bytes"));
            }
            let mut tokens = tokenize(text)?.into_iter().peekable();
            let target = parse_or(&mut tokens, 0)?;
            match tokens.next() {
                Some(Token::Word(word)) => Err(format!("`and`, `or` or a comma is missing before `{word}`")),
                Some(Token::Close) => Err("a `)` has no `(`".into()),
                Some(_) => Err("`and`, `or` or a comma is missing".into()),
                None if target.terms().len() > MAX_PATTERNS => {
                    Err(format!("it has over {MAX_PATTERNS} patterns"))
                }
                None => Ok(target),
            }
        };
        parse()
            .map_err(|why| Error::invalid(format!("cannot read the target `{}`: {why}", shorten(text, 80))))
    }
}

#[derive(PartialEq)]
enum Token {
    Open,
    Close,
    And,
    Or,
    Not,
    Word(String),
}

type Tokens = Peekable<std::vec::IntoIter<Token>>;

fn tokenize(text: &str) -> Result<Vec<Token>, String> {
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let mut is_quoted = false;
        let ends_word = |c: char| {
            is_quoted ^= c == '"';
            !is_quoted && (c.is_whitespace() || "(),".contains(c))
        };
        let length = rest.find(ends_word).unwrap_or(rest.len()).max(first.len_utf8());
        let word = &rest[..length];
        tokens.push(match word.to_ascii_lowercase().as_str() {
            _ if is_quoted => return Err("a quote is not closed".into()),
            _ if length > MAX_WORD_BYTES => {
                return Err(format!("a word is longer than {MAX_WORD_BYTES} bytes"));
            }
            "(" => Token::Open,
            ")" => Token::Close,
            "," | "or" => Token::Or,
            "and" => Token::And,
            "not" => Token::Not,
            _ => Token::Word(word.replace('"', "")),
        });
        rest = rest[length..].trim_start();
    }
    Ok(tokens)
}

fn parse_or(tokens: &mut Tokens, depth: usize) -> Result<Target, String> {
    let (mut names, mut others) = (BTreeSet::new(), Vec::new());
    loop {
        let mut all = vec![parse_operand(tokens, depth)?];
        while tokens.next_if_eq(&Token::And).is_some() {
            all.push(parse_operand(tokens, depth)?);
        }
        match join(all, Target::And) {
            Target::Names(more) => names.extend(more),
            other => others.push(other),
        }
        if tokens.next_if_eq(&Token::Or).is_none() {
            others.extend((!names.is_empty()).then_some(Target::Names(names)));
            return Ok(join(others, Target::Or));
        }
    }
}

fn join(mut targets: Vec<Target>, operator: fn(Vec<Target>) -> Target) -> Target {
    if targets.len() == 1 { targets.remove(0) } else { operator(targets) }
}

fn parse_operand(tokens: &mut Tokens, depth: usize) -> Result<Target, String> {
    match tokens.next() {
        _ if depth > MAX_DEPTH => Err(format!("it is nested more than {MAX_DEPTH} deep")),
        Some(Token::Not) => Ok(Target::Not(parse_operand(tokens, depth + 1)?.into())),
        Some(Token::Open) => {
            let inner = parse_or(tokens, depth + 1)?;
            tokens.next_if_eq(&Token::Close).map(|_| inner).ok_or_else(|| "a `(` is not closed".into())
        }
        Some(Token::Word(word)) => parse_term(&word),
        _ => Err("a name or pattern is missing beside an operator or comma".into()),
    }
}

fn parse_term(word: &str) -> Result<Target, String> {
    let lower = word.to_ascii_lowercase();
    if let Some((key, value)) = word.split_once('=') {
        let (key, is_negated) = key.strip_suffix('!').map_or((key, false), |key| (key, true));
        if key.is_empty() || value.is_empty() || value.starts_with('=') {
            return Err(format!("`{word}` should be KEY=VALUE, with no spaces"));
        }
        let term = match key.to_ascii_lowercase().strip_prefix("fact.") {
            Some(fact) => Target::Fact(fact.into(), WildMatch::new_case_insensitive(value)),
            None => Target::Label(key.into(), WildMatch::new(value)),
        };
        return Ok(if is_negated { Target::Not(term.into()) } else { term });
    }
    if let Some(address) =
        word.parse().map(Target::Address).ok().or_else(|| word.parse().map(Target::Network).ok())
    {
        return Ok(address);
    }
    match lower.as_str() {
        "*" => Ok(Target::All),
        "is:online" => Ok(Target::Online(true)),
        "is:offline" => Ok(Target::Online(false)),
        _ if word.is_empty() || !word.chars().all(|c| c.is_ascii_alphanumeric() || "._-*?".contains(c)) => {
            Err(format!(
                "`{word}` is not a host name, a pattern with * or ?, an address, KEY=VALUE, is:online or is:offline"
            ))
        }
        _ if word.contains(['*', '?']) => Ok(Target::NameGlob(WildMatch::new(&lower))),
        _ => Ok(Target::Names([lower].into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matching(target: &str) -> String {
        let target: Target = target.parse().unwrap();
        let fleet = [
            ("web-1", "prod", "Linux", "10.1.2.3"),
            ("web-2", "test", "linux", "10.2.0.1"),
            ("db-1", "prod", "Windows 11", "fd00::1"),
        ];
        let matches = fleet.into_iter().filter(|(name, env, os, address)| {
            let (labels, facts) =
                ([("env".into(), env.to_string())].into(), [("os".into(), os.to_string())].into());
            let addresses = [address.parse().unwrap()];
            target.matches(Candidate {
                name,
                labels: &labels,
                facts: &facts,
                addresses: &addresses,
                online: *name != "web-2",
            })
        });
        matches.map(|host| host.0).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn targets_match() {
        let cases = [
            ("*", "web-1 web-2 db-1"),
            ("WEB-1", "web-1"),
            ("web", ""),
            (" Web-* ", "web-1 web-2"),
            ("web-2,db-?", "web-2 db-1"),
            ("10.1.2.3", "web-1"),
            ("10.0.0.0/8", "web-1 web-2"),
            ("fd00::/8", "db-1"),
            ("env=prod", "web-1 db-1"),
            ("env=PROD", ""),
            ("env!=prod", "web-2"),
            ("fact.os=linux", "web-1 web-2"),
            ("fact.os=\"windows 1*\"", "db-1"),
            ("is:offline", "web-2"),
            ("db-1 or web-* AND env=test", "web-2 db-1"),
            ("(db-1 or web-*) and env=test", "web-2"),
            ("not web-1 and is:online", "db-1"),
            ("not(web-1,db-1)", "web-2"),
        ];
        for (target, hosts) in cases {
            assert_eq!(matching(target), hosts, "{target}");
        }
    }

    #[test]
    fn a_malformed_target_is_refused_with_the_cause() {
        let deep = "not ".repeat(100_000) + "a";
        let cases = [
            (" ", "empty"),
            ("web-1 web-2", "missing before `web-2`"),
            ("web-1,", "missing beside"),
            ("(a", "not closed"),
            ("a)", "has no `(`"),
            ("env = prod", "missing before `=`"),
            ("env==prod", "KEY=VALUE"),
            ("10.0.0.0/33", "not a host name"),
            ("a，b", "not a host name"),
            ("k=\"v", "quote"),
            (&deep, "nested"),
            ("* and not env=“prod”", "'“'"),
            ("not env=prod，h9", "'，'"),
            ("env!='prod'", "no label"),
            ("env=prod\u{200b}", "200b"),
        ];
        for (target, cause) in cases {
            let error = Target::typed(target).unwrap_err().message;
            assert!(error.contains(cause), "{error}");
        }
        assert!(Target::for_access("env=prod and not fact.os=windows").is_err());
    }

    #[test]
    fn no_text_panics_and_double_negation_changes_nothing() {
        let pieces = [
            "web-1",
            "*",
            "(",
            ")",
            " ",
            ",",
            " and ",
            " not ",
            "env=prod",
            "\"",
            "=",
            "é",
            "!",
            "is:online",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String =
                (0..random.usize(1..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            if text.parse::<Target>().is_ok() {
                assert_eq!(matching(&text), matching(&format!("not not ({text})")), "{text}");
            }
        }
    }
}
