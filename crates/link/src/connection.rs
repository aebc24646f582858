//! One connection: calls go out and come in at the same time, matched by sequence id.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use drover_schema::methods::Method;
use drover_schema::{Wire, message};
use parking_lot::Mutex;
use thrift::ApplicationErrorKind;
use thrift::protocol::TMessageType;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::trunk::Carrier;

/// The link closes when this many of its largest frames wait to be sent, or this many bytes if that is more.
const MAX_UNSENT_FRAMES: usize = 32;
const MAX_UNSENT_BYTES: usize = 256 << 20;
const MAX_WAITING_CALLS: usize = 32;
const LAST_WRITE_TIME: Duration = Duration::from_secs(1);
const KEEPALIVE: &str = "keepalive";

#[derive(Clone, Copy)]
pub struct Options {
    pub max_frame_bytes: usize,
    /// The link closes when no byte has come for this long, and sends a keepalive at half of it.
    pub max_silence: Option<Duration>,
}

impl Options {
    pub const AGENT: Self = Self { max_frame_bytes: 8 << 20, max_silence: Some(Duration::from_secs(12)) };
    /// For a peer that has not proved who it is. It may be a stock client, which a keepalive would confuse.
    pub const STRANGER: Self = Self { max_frame_bytes: 16 << 10, max_silence: None };
    /// On one machine, where the kernel tells when the peer has gone.
    pub const LOCAL: Self = Self { max_silence: None, ..Self::AGENT };
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum LinkError {
    #[error("{0}")]
    Closed(String),
    #[error("{0}")]
    Remote(String),
    #[error("a malformed message: {0}")]
    Malformed(String),
}

impl From<thrift::Error> for LinkError {
    fn from(error: thrift::Error) -> Self {
        match error {
            thrift::Error::Application(error) => Self::Remote(error.message),
            thrift::Error::Protocol(error) => Self::Malformed(error.message),
            other => Self::Malformed(other.to_string()),
        }
    }
}

enum Awaiter {
    Caller(oneshot::Sender<Vec<u8>>),
    /// The link that the call came from, and its sequence id there.
    Origin(Link, i32),
}

struct State {
    unsent: Vec<u8>,
    awaited: HashMap<i32, Awaiter>,
    sequence: i32,
    last_heard: Instant,
    max_frame_bytes: usize,
    closed: Option<String>,
}

struct Shared {
    state: Mutex<State>,
    has_unsent: Notify,
    closing: Notify,
    /// Set if it runs inside another link.
    carrier: Option<Carrier>,
}

/// The sending half of a connection.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

/// The calls that the peer makes, in order. Dropping this closes the link.
pub struct Calls {
    queue: mpsc::Receiver<Call>,
    link: Link,
}

/// A call from the peer that waits for its reply.
pub struct Call {
    name: String,
    sequence: i32,
    is_one_way: bool,
    frame: Vec<u8>,
    link: Link,
}

impl Link {
    pub fn start(stream: impl AsyncRead + AsyncWrite + Send + 'static, options: Options) -> (Self, Calls) {
        let (link, sender, calls) = Self::new(options.max_frame_bytes, None);
        tokio::spawn(link.clone().drive(stream, options, sender));
        (link, calls)
    }

    pub(crate) fn new(max_frame_bytes: usize, carrier: Option<Carrier>) -> (Self, mpsc::Sender<Call>, Calls) {
        let state = State {
            unsent: Vec::new(),
            awaited: HashMap::new(),
            sequence: 0,
            last_heard: Instant::now(),
            max_frame_bytes,
            closed: None,
        };
        let (has_unsent, closing) = (Notify::new(), Notify::new());
        let link = Self(Arc::new(Shared { state: Mutex::new(state), has_unsent, closing, carrier }));
        let (sender, queue) = mpsc::channel(MAX_WAITING_CALLS);
        (link.clone(), sender, Calls { queue, link })
    }

    /// Returns the sequence id for a new call.
    fn expect_reply(&self, awaiter: Awaiter) -> i32 {
        let mut state = self.0.state.lock();
        state.sequence = state.sequence.wrapping_add(1);
        let sequence = state.sequence;
        if state.closed.is_none() {
            state.awaited.insert(sequence, awaiter);
        }
        sequence
    }

    /// Makes another link's call on this one, and sends the reply back, without reading either.
    pub fn relay(&self, Call { name, sequence, is_one_way, frame, link }: Call) {
        let own = if is_one_way { 0 } else { self.expect_reply(Awaiter::Origin(link, sequence)) };
        self.send(message::resequenced(&frame, &name, own));
    }

    /// Queues the call at once, so calls arrive in the order in which they were made, awaited or not.
    pub fn call<M: Method>(
        &self,
        argument: &M::Argument,
    ) -> impl Future<Output = Result<M::Reply, LinkError>> + use<M> {
        let (reply, replied) = oneshot::channel();
        let sequence = self.expect_reply(Awaiter::Caller(reply));
        self.send(message::with_value(M::NAME, TMessageType::Call, sequence, argument));
        let link = self.clone();
        async move {
            let frame = replied.await.map_err(|_| link.why_closed())?;
            Ok(message::value(&frame, message::REPLY_FIELD)?)
        }
    }

    pub fn notify<M: Method>(&self, argument: &M::Argument) {
        self.send(message::with_value(M::NAME, TMessageType::OneWay, 0, argument));
    }

    /// Stops reading at once. What is already queued gets a moment to leave.
    pub fn close(&self, reason: &str) {
        let mut state = self.0.state.lock();
        if state.closed.is_some() {
            return;
        }
        state.closed = Some(reason.to_owned());
        self.0.carrier.iter().for_each(|carrier| carrier.close(reason));
        state.awaited.clear();
        self.0.closing.notify_one();
        self.0.has_unsent.notify_one();
    }

    pub fn allow_frames_of(&self, bytes: usize) {
        self.0.state.lock().max_frame_bytes = bytes;
    }

    pub fn is_closed(&self) -> bool {
        self.0.state.lock().closed.is_some()
    }

    pub fn why_closed(&self) -> LinkError {
        LinkError::Closed(self.0.state.lock().closed.clone().unwrap_or_default())
    }

    pub fn silent_for(&self) -> Duration {
        self.0.state.lock().last_heard.elapsed()
    }

    /// Whether it runs inside another link.
    pub fn is_carried(&self) -> bool {
        self.0.carrier.is_some()
    }

    pub fn unanswered(&self) -> usize {
        self.0.state.lock().awaited.len()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.0.state.lock().unsent.len()
    }

    pub(crate) fn hear(&self) {
        self.0.state.lock().last_heard = Instant::now();
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn send(&self, frame: Vec<u8>) {
        let mut state = self.0.state.lock();
        if state.closed.is_some() {
            return;
        }
        if let Some(carrier) = &self.0.carrier {
            return carrier.carry(frame);
        }
        if state.unsent.is_empty() {
            state.unsent = frame;
        } else if state.unsent.len() < MAX_UNSENT_BYTES.max(MAX_UNSENT_FRAMES * state.max_frame_bytes) {
            state.unsent.extend(frame);
        } else {
            drop(state);
            return self.close("the peer does not read what is sent to it");
        }
        self.0.has_unsent.notify_one();
    }

    async fn drive(self, stream: impl AsyncRead + AsyncWrite, options: Options, calls: mpsc::Sender<Call>) {
        let (reader, writer) = tokio::io::split(stream);
        let mut writing = std::pin::pin!(self.write_frames(writer, options));
        let (outcome, is_writing) = tokio::select! {
            outcome = self.read_frames(reader, options, calls) => (outcome, true),
            outcome = &mut writing => (outcome, false),
            () = self.0.closing.notified() => (Ok(()), true),
        };
        if let Err(error) = outcome {
            let has_hung_up = error.kind() == io::ErrorKind::UnexpectedEof;
            self.close(&if has_hung_up {
                "the peer closed the connection".to_owned()
            } else {
                error.to_string()
            });
        }
        if is_writing {
            let _ = timeout(LAST_WRITE_TIME, writing).await;
        }
    }

    async fn write_frames(&self, writer: impl AsyncWrite, options: Options) -> io::Result<()> {
        let mut writer = std::pin::pin!(writer);
        loop {
            let (bytes, is_closed) = {
                let mut state = self.0.state.lock();
                (std::mem::take(&mut state.unsent), state.closed.is_some())
            };
            writer.write_all(&bytes).await?;
            writer.flush().await?;
            drop(bytes);
            if is_closed {
                return writer.shutdown().await;
            }
            if within(options.max_silence.map(|silence| silence / 2), self.0.has_unsent.notified())
                .await
                .is_none()
            {
                self.send(message::with_value(KEEPALIVE, TMessageType::OneWay, 0, &String::new()));
            }
        }
    }

    async fn read_frames(
        &self,
        reader: impl AsyncRead,
        options: Options,
        calls: mpsc::Sender<Call>,
    ) -> io::Result<()> {
        let mut reader = std::pin::pin!(BufReader::with_capacity(1024, reader));
        loop {
            let mut length = [0; 4];
            self.fill(&mut reader, &mut length, options).await?;
            let length = u32::from_be_bytes(length) as usize;
            let limit = self.0.state.lock().max_frame_bytes;
            if length > limit {
                return Err(io::Error::other(format!(
                    "a frame of {length} bytes is over the limit of {limit}"
                )));
            }
            let mut frame = vec![0; length];
            self.fill(&mut reader, &mut frame, options).await?;
            self.take(frame, &calls).await?;
        }
    }

    /// Hands a frame that has come to whoever waits for it.
    pub(crate) async fn take(&self, frame: Vec<u8>, calls: &mpsc::Sender<Call>) -> io::Result<()> {
        let header = message::header(&frame).map_err(|error| io::Error::other(LinkError::from(error)))?;
        let (name, sequence) = (header.name, header.sequence_number);
        if matches!(header.message_type, TMessageType::Reply | TMessageType::Exception) {
            let awaiter = self.0.state.lock().awaited.remove(&sequence);
            match awaiter {
                Some(Awaiter::Caller(caller)) => _ = caller.send(frame),
                Some(Awaiter::Origin(link, theirs)) => link.send(message::resequenced(&frame, &name, theirs)),
                None => {}
            }
        } else if name != KEEPALIVE {
            let is_one_way = header.message_type == TMessageType::OneWay;
            let call = Call { name, sequence, is_one_way, frame, link: self.clone() };
            calls.send(call).await.map_err(|_| io::Error::other("nobody takes calls"))?;
        }
        Ok(())
    }

    /// Times each read rather than the frame, so a large frame on a slow line is not silence.
    async fn fill(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        mut buffer: &mut [u8],
        options: Options,
    ) -> io::Result<()> {
        while !buffer.is_empty() {
            let read = within(options.max_silence, reader.read(buffer)).await;
            match read.ok_or_else(|| io::Error::other("the peer fell silent"))?? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => buffer = &mut buffer[count..],
            }
            self.hear();
        }
        Ok(())
    }
}

async fn within<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Option<T> {
    match limit {
        Some(limit) => timeout(limit, work).await.ok(),
        None => Some(work.await),
    }
}

impl Calls {
    /// Fails once the link has closed and every call that came before that is taken.
    pub async fn next(&mut self) -> Result<Call, LinkError> {
        self.queue.recv().await.ok_or_else(|| self.link.why_closed())
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.link.close("this side closed the connection");
    }
}

impl Call {
    /// The method's name, without the service that a multiplexing client puts before it.
    pub fn method(&self) -> &str {
        self.name.rsplit(':').next().unwrap_or_default()
    }

    pub fn bytes(&self) -> usize {
        self.frame.len()
    }

    /// Takes the argument out of the call. If it is malformed, the peer is told so.
    pub fn argument<M: Method>(&mut self) -> Result<M::Argument, LinkError> {
        let argument = message::value(&std::mem::take(&mut self.frame), message::ARGUMENT_FIELD)
            .map_err(LinkError::from);
        argument.inspect_err(|error| self.throw(ApplicationErrorKind::ProtocolError, &error.to_string()))
    }

    /// One of several arguments. A client leaves out those that are null.
    pub fn field<T: Wire>(&self, id: i16) -> Result<Option<T>, LinkError> {
        Ok(message::field(&self.frame, id)?)
    }

    /// `None` is the reply of a `void` method.
    pub fn reply_text(self, text: Option<&String>) {
        self.link.send(match text {
            Some(text) => message::with_value(self.method(), TMessageType::Reply, self.sequence, text),
            None => message::empty(self.method(), TMessageType::Reply, self.sequence),
        });
    }

    pub fn reply<M: Method>(self, reply: &M::Reply) {
        self.link.send(message::with_value(self.method(), TMessageType::Reply, self.sequence, reply));
    }

    pub fn fail(self, message: &str) {
        self.throw(ApplicationErrorKind::InternalError, message);
    }

    pub fn answer<M: Method>(self, outcome: Result<M::Reply, impl ToString>) {
        match outcome {
            Ok(reply) => self.reply::<M>(&reply),
            Err(error) => self.fail(&error.to_string()),
        }
    }

    pub fn refuse_unknown(self) {
        self.throw(
            ApplicationErrorKind::UnknownMethod,
            &format!("`{}` is not a method that you can call", self.method()),
        );
    }

    fn throw(&self, kind: ApplicationErrorKind, message: &str) {
        self.link.send(message::exception(self.method(), self.sequence, kind, message));
    }
}

#[cfg(test)]
mod tests {
    use drover_schema::methods::Probe;

    use super::*;

    fn pair(options: Options) -> ((Link, Calls), (Link, Calls)) {
        let (near, far) = tokio::io::duplex(64);
        (Link::start(near, options), Link::start(far, options))
    }

    #[tokio::test]
    async fn replies_find_their_calls_in_any_order() {
        let ((near, _keep), (_far, mut calls)) = pair(Options::AGENT);
        let (first, second) = (near.call::<Probe>(&"1".into()), near.call::<Probe>(&"2".into()));
        let (mut one, two) = (calls.next().await.unwrap(), calls.next().await.unwrap());
        two.fail("no");
        let text = one.argument::<Probe>().unwrap();
        one.reply::<Probe>(&text);
        assert_eq!(first.await.unwrap(), "1");
        assert!(matches!(second.await, Err(LinkError::Remote(message)) if message == "no"));
    }

    #[tokio::test]
    async fn a_frame_past_the_limit_closes_the_link() {
        let ((near, _keep), (_far, mut calls)) = pair(Options::STRANGER);
        let call = near.call::<Probe>(&"x".repeat(20_000));
        assert!(calls.next().await.err().unwrap().to_string().contains("over the limit"));
        assert!(matches!(call.await, Err(LinkError::Closed(_))));
    }

    #[tokio::test]
    async fn silence_closes_the_link() {
        let (near, _mute) = tokio::io::duplex(1024);
        let (_link, mut calls) =
            Link::start(near, Options { max_silence: Some(Duration::from_millis(20)), ..Options::AGENT });
        assert_eq!(calls.next().await.err().unwrap().to_string(), "the peer fell silent");
    }
}
