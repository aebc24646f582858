//! What is kept of a running execution's two streams. No secret gets into it.

use std::sync::Arc;

use drover_runner::{Capture, Mask, Output};
use drover_schema::{Captured, OutputRequest, OutputSlice, slice_output};
use parking_lot::Mutex;

#[derive(Clone)]
pub struct LiveOutput(Arc<Mutex<[(Mask, Capture); 2]>>);

impl LiveOutput {
    /// Of each stream it keeps `limit_bytes`: half from the start, half from the end.
    pub fn new(limit_bytes: usize, mask: Mask) -> Self {
        Self(Arc::new(Mutex::new([mask.clone(), mask].map(|mask| (mask, Capture::new(limit_bytes))))))
    }

    pub fn push(&self, stream: Output, bytes: &[u8]) {
        let (mask, capture) = &mut self.0.lock()[stream as usize];
        mask.push(bytes, false, |safe| capture.push(safe));
    }

    pub fn masked(&self, text: &str) -> String {
        self.0.lock()[0].0.text(text)
    }

    pub fn has_stdout(&self) -> bool {
        self.0.lock()[Output::Stdout as usize].1.total() > 0
    }

    pub fn total(&self) -> i64 {
        self.0.lock().iter().map(|(_, capture)| capture.total() as i64).sum()
    }

    pub fn slice(&self, request: &OutputRequest) -> OutputSlice {
        let (_, capture) = &mut self.0.lock()[usize::from(request.stderr)];
        let total = capture.total() as i64;
        let (head, tail) = capture.head_and_tail();
        slice_output(head, tail, total, request.offset, request.limit as usize)
    }

    pub fn finish(&self) -> [Option<Captured>; 2] {
        self.0.lock().each_mut().map(|(mask, capture)| {
            mask.push(&[], true, |safe| capture.push(safe));
            let total = capture.total() as i64;
            let (head, tail) = capture.head_and_tail();
            (total > 0).then(|| Captured { head: head.to_vec(), tail: tail.to_vec(), total })
        })
    }
}
