//! Output as lines that can be shown one at a time, in the colours that a terminal would give them.

const ESCAPE: u8 = 0x1b;
/// The rest of a longer line is only in the download.
const MAX_LINE_CHARS: usize = 2000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Style {
    /// From 0 for black to 7 for white. Bright and extended colours come to the nearest of these.
    pub colour: Option<u8>,
    pub is_bold: bool,
}

#[derive(Default)]
pub struct Log {
    bytes: Vec<u8>,
    /// Of each line: where it starts, and the style that it inherits.
    starts: Vec<(usize, Style)>,
}

fn nearest(channels: [u16; 3]) -> u8 {
    let brightest = channels.into_iter().max().unwrap_or_default();
    channels.into_iter().rev().fold(0, |colour, channel| colour << 1 | u8::from(channel > brightest / 2))
}

impl Style {
    fn apply(&mut self, parameters: &str) {
        let mut codes = parameters.split([';', ':']).map(|code| code.parse::<u16>().unwrap_or_default());
        while let Some(code) = codes.next() {
            let mut next = || codes.next().unwrap_or_default();
            match code {
                0 => *self = Self::default(),
                1 | 22 => self.is_bold = code == 1,
                30..=37 | 90..=97 => self.colour = Some((code % 10) as u8),
                39 => self.colour = None,
                38 | 48 => {
                    let colour = match (next(), next()) {
                        (2, red) => Some(nearest([red, next(), next()])),
                        (_, index @ ..16) => Some(index as u8 % 8),
                        (_, index @ ..232) => {
                            Some(nearest([(index - 16) / 36, (index - 16) / 6 % 6, (index - 16) % 6]))
                        }
                        _ => None,
                    };
                    self.colour = if code == 38 { colour } else { self.colour };
                }
                _ => {}
            }
        }
    }
}

/// The pieces of a line, without its control sequences. A carriage return starts it again, as a progress bar expects.
fn pieces(line: &[u8], style: &mut Style) -> Vec<(Style, String)> {
    let (text, mut pieces) = (String::from_utf8_lossy(line), Vec::<(Style, String)>::new());
    let mut chars = text.trim_end_matches(['\n', '\r']).chars();
    while let Some(char) = chars.next() {
        match char {
            '\r' => pieces.clear(),
            '\x1b' => match chars.next() {
                Some('[') => {
                    let rest = chars.as_str();
                    if chars.find(|char| ('@'..='~').contains(char)) == Some('m') {
                        style.apply(&rest[..rest.len() - chars.as_str().len() - 1]);
                    }
                }
                Some(']') if chars.find(|char| ['\x07', '\x1b'].contains(char)) == Some('\x1b') => {
                    _ = chars.next()
                }
                Some('(' | ')') => _ = chars.next(),
                _ => {}
            },
            _ => {
                // Shown, so that nothing in a log can hide or reorder text.
                let is_hidden = drover_model::names::is_hiding(char) && char != '\t';
                let char = if is_hidden { char::REPLACEMENT_CHARACTER } else { char };
                match pieces.last_mut().filter(|(last, _)| last == style) {
                    Some((_, text)) => text.push(char),
                    None => pieces.push((*style, char.into())),
                }
            }
        }
    }
    pieces
}

impl Log {
    pub fn of(text: &str) -> Self {
        let mut log = Self::default();
        log.push(text.as_bytes());
        log
    }

    pub fn push(&mut self, more: &[u8]) {
        self.bytes.extend(more);
        let (mut start, mut style) = self.starts.pop().unwrap_or_default();
        for line in self.bytes[start..].split_inclusive(|byte| *byte == b'\n') {
            self.starts.push((start, style));
            if line.contains(&ESCAPE) {
                pieces(line, &mut style);
            }
            start += line.len();
        }
    }

    pub fn lines(&self) -> usize {
        self.starts.len()
    }

    fn whole_line(&self, at: usize) -> Vec<(Style, String)> {
        let Some((start, mut style)) = self.starts.get(at).copied() else { return Vec::new() };
        pieces(
            &self.bytes[start..self.starts.get(at + 1).map_or(self.bytes.len(), |(next, _)| *next)],
            &mut style,
        )
    }

    pub fn line(&self, at: usize) -> Vec<(Style, String)> {
        let mut room = Some(MAX_LINE_CHARS);
        let fitting = self.whole_line(at).into_iter().map_while(|(style, text)| {
            let shown = drover_model::names::shorten(&text, room?);
            room = room?.checked_sub(text.chars().count());
            Some((style, shown))
        });
        fitting.collect()
    }

    pub fn plain(&self, at: usize) -> String {
        self.whole_line(at).into_iter().map(|(_, text)| text).collect()
    }

    /// The lines that hold the text, in any letter case.
    pub fn find(&self, text: &str) -> Vec<usize> {
        let text = text.to_lowercase();
        (0..self.lines()).filter(|at| self.plain(*at).to_lowercase().contains(&text)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "plain \x1b[1;31mréd\r\nstill\x1b[0m <b>\n10%\r\x1b[K100%\n\x1b]0;title\x07\x1b[38;5;46;48;2;1;2;3mgreen\x00";

    #[test]
    fn colours_carry_over_lines_however_the_bytes_arrive() {
        let (red, green) =
            (Style { colour: Some(1), is_bold: true }, Style { colour: Some(2), is_bold: false });
        let piece = |style, text: &str| (style, text.to_owned());
        let wanted = [
            vec![piece(Style::default(), "plain "), piece(red, "réd")],
            vec![piece(red, "still"), piece(Style::default(), " <b>")],
            vec![piece(Style::default(), "100%")],
            vec![piece(green, "green\u{fffd}")],
        ];
        for size in 1..TEXT.len() {
            let mut log = Log::default();
            TEXT.as_bytes().chunks(size).for_each(|chunk| log.push(chunk));
            assert_eq!((0..log.lines()).map(|at| log.line(at)).collect::<Vec<_>>(), wanted, "{size}");
        }
    }

    #[test]
    fn a_search_sees_through_colours_and_past_what_is_shown() {
        let log = Log::of(&format!("{TEXT}\n{}end", "x".repeat(5000)));
        assert_eq!([log.find("PLAIN RÉD"), log.find("31m"), log.find("xend")], [vec![0], vec![], vec![4]]);
        assert!(log.line(4)[0].1.ends_with("x…"));
    }
}
