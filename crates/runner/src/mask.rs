//! Takes secrets out of a stream, however it is cut into pieces.

use memchr::memmem;

const MASKED: &[u8] = b"***";
/// A shorter line of a secret that has several would match too much else.
const SHORTEST_LINE: usize = 8;

#[derive(Clone, Default)]
pub struct Mask {
    forms: Vec<Vec<u8>>,
    /// The end of the stream so far, from where a secret may be beginning.
    held: Vec<u8>,
}

impl Mask {
    /// Also masks each secret as JSON or a shell's trace would quote it, and line by line.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a String>) -> Self {
        let mut forms = Vec::new();
        for secret in secrets {
            let json = serde_json::Value::from(secret.as_str()).to_string();
            let json = &json[1..json.len() - 1];
            let escape = |c: char| {
                c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect::<String>()
            };
            let in_ascii = json.chars().map(|c| if c.is_ascii() { c.into() } else { escape(c) }).collect();
            forms.extend([
                secret.clone(),
                secret.trim().into(),
                json.into(),
                in_ascii,
                secret.replace('\'', r"'\''"),
            ]);
            forms.extend(
                secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE).map(Into::into),
            );
        }
        forms.retain(|form| !form.is_empty());
        forms.sort();
        forms.dedup();
        let bytes = forms.iter().map(|form| form.clone().into_bytes());
        #[cfg(windows)]
        let bytes = bytes
            .chain(forms.iter().filter(|form| !form.is_ascii()).map(|form| crate::os::in_code_page(form)));
        Self { forms: bytes.collect(), held: Vec::new() }
    }

    /// Passes on all that is certainly no part of a secret. With `is_last`, nothing is held back.
    pub fn push(&mut self, bytes: &[u8], is_last: bool, mut out: impl FnMut(&[u8])) {
        if self.forms.is_empty() {
            return out(bytes);
        }
        self.held.extend(bytes);
        let text = &self.held;
        let may_begin = |form: &Vec<u8>| {
            (text.len().saturating_sub(form.len() - 1)..text.len()).find(|at| form.starts_with(&text[*at..]))
        };
        let mut sure =
            self.forms.iter().filter(|_| !is_last).filter_map(may_begin).min().unwrap_or(text.len());
        let mut found: Vec<(usize, usize)> = self
            .forms
            .iter()
            .flat_map(|form| memmem::find_iter(text, form).map(|at| (at, at + form.len())))
            .collect();
        found.sort_unstable();
        // Secrets that overlap are masked as one.
        found.dedup_by(|next, last| (next.0 < last.1).then(|| last.1 = last.1.max(next.1)).is_some());
        let mut passed = 0;
        for (start, end) in found {
            if end > sure {
                // Or a stream of nothing but a secret's overlapping copies would be held for ever.
                if text.len() - start < 1 << 20 {
                    sure = sure.min(start);
                    break;
                }
                sure = end;
            }
            out(&text[passed..start]);
            out(MASKED);
            passed = end;
        }
        out(&text[passed..sure]);
        self.held.drain(..sure);
    }

    pub fn text(&self, text: &str) -> String {
        let mut masked = Vec::new();
        Self { forms: self.forms.clone(), held: Vec::new() }
            .push(text.as_bytes(), true, |bytes| masked.extend(bytes));
        String::from_utf8_lossy(&masked).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_in_each_form_however_the_stream_is_cut() {
        let secrets = ["it's é", "abab", "ababc", "first line\nsecond line"].map(String::from);
        let stream =
            r#"it's é|'it'\''s é'|"it's \u00e9"|ababc|abab|aba|second line|first line\nsecond line|it's"#;
        for piece in 1..40 {
            let (mut mask, mut masked) = (Mask::new(&secrets), Vec::new());
            stream
                .as_bytes()
                .chunks(piece)
                .for_each(|chunk| mask.push(chunk, false, |bytes| masked.extend(bytes)));
            mask.push(&[], true, |bytes| masked.extend(bytes));
            assert_eq!(str::from_utf8(&masked).unwrap(), r#"***|'***'|"***"|***|***|aba|***|***|it's"#);
        }
    }
}
