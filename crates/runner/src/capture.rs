//! The first and last bytes of a stream, in bounded memory.

use std::collections::VecDeque;

pub struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
    half: usize,
}

impl Capture {
    /// Keeps at most `limit` bytes: half from the start and half from the end.
    pub fn new(limit: usize) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), total: 0, half: limit / 2 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (first, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(first);
        let rest = &rest[rest.len().saturating_sub(self.half)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(self.half));
        self.tail.extend(rest);
    }

    /// Counts the dropped bytes too.
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn head_and_tail(&mut self) -> (&[u8], &[u8]) {
        (&self.head, self.tail.make_contiguous())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_both_ends_however_the_stream_is_cut() {
        for length in 0..30u8 {
            let stream: Vec<u8> = (0..length).collect();
            for piece in 1..30 {
                let mut capture = Capture::new(10);
                stream.chunks(piece).for_each(|chunk| capture.push(chunk));
                let (head, rest) = stream.split_at(stream.len().min(5));
                assert_eq!(capture.total(), u64::from(length));
                assert_eq!(capture.head_and_tail(), (head, &rest[rest.len().saturating_sub(5)..]));
            }
        }
    }
}
