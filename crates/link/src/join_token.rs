//! What an agent needs for its first connection, as one word.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use crate::tls::Fingerprint;

const PREFIX: &str = "drj_";

#[derive(Clone, PartialEq)]
pub struct JoinToken {
    /// One, or several with commas between them.
    pub address: String,
    pub ca: Fingerprint,
    pub secret: String,
}

impl fmt::Display for JoinToken {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let bytes = [&self.ca[..], format!("{} {} .", self.address, self.secret).as_bytes()].concat();
        write!(out, "{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for JoinToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let bytes = BASE64_URL_SAFE_NO_PAD
                .decode(text.trim_start_matches('\u{feff}').trim().strip_prefix(PREFIX)?)
                .ok()?;
            let (ca, rest) = bytes.split_first_chunk()?;
            let (address, secret) = str::from_utf8(rest).ok()?.strip_suffix(" .")?.split_once(' ')?;
            Some(Self { address: address.into(), ca: *ca, secret: secret.into() })
        };
        parse()
            .ok_or("this is not a whole join token; `drover join-token` prints one, which starts with drj_")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_reads_back_whole_or_not_at_all() {
        let token = JoinToken { address: "[::1]:8421".into(), ca: [7; 32], secret: "secret".into() };
        let text = token.to_string();
        assert!(format!(" {text}\r\n").parse() == Ok(token));
        assert!((0..text.len()).all(|length| text[..length].parse::<JoinToken>().is_err()));
    }
}
