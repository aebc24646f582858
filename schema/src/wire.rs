//! One trait for everything that can be an argument or a reply.

use thrift::TConfiguration;
use thrift::protocol::{
    TBinaryInputProtocol, TBinaryOutputProtocol, TInputProtocol, TListIdentifier, TOutputProtocol,
    TSerializable, TType,
};

use crate::generated::*;

const MAX_CONTAINER_ITEMS: usize = 100_000;

pub trait Wire: Sized + Send + 'static {
    const TYPE: TType;
    fn read(input: &mut dyn TInputProtocol) -> thrift::Result<Self>;
    fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()>;
}

/// Runs `read` on `bytes`, with limits that keep its memory in proportion to them.
pub fn decode<T>(
    bytes: &[u8],
    read: impl FnOnce(&mut dyn TInputProtocol) -> thrift::Result<T>,
) -> thrift::Result<T> {
    let limits = TConfiguration::builder()
        .max_string_size(Some(bytes.len()))
        .max_container_size(Some(bytes.len().min(MAX_CONTAINER_ITEMS)))
        .build()?;
    // Not strict, since some stock clients still write the old header by default.
    read(&mut TBinaryInputProtocol::with_config(bytes, false, limits))
}

/// Appends what `write` writes to `bytes`.
pub fn encode(bytes: &mut Vec<u8>, write: impl FnOnce(&mut dyn TOutputProtocol) -> thrift::Result<()>) {
    let mut output = TBinaryOutputProtocol::with_config(bytes, true, TConfiguration::no_limits());
    write(&mut output).expect("writing to memory cannot fail");
}

impl Wire for String {
    const TYPE: TType = TType::String;

    fn read(input: &mut dyn TInputProtocol) -> thrift::Result<Self> {
        input.read_string()
    }

    fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
        output.write_string(self)
    }
}

impl Wire for i64 {
    const TYPE: TType = TType::I64;

    fn read(input: &mut dyn TInputProtocol) -> thrift::Result<Self> {
        input.read_i64()
    }

    fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
        output.write_i64(*self)
    }
}

impl<T: Wire> Wire for Vec<T> {
    const TYPE: TType = TType::List;

    fn read(input: &mut dyn TInputProtocol) -> thrift::Result<Self> {
        let list = input.read_list_begin()?;
        (0..list.size).map(|_| T::read(input)).collect()
    }

    fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
        output.write_list_begin(&TListIdentifier::new(T::TYPE, self.len() as i32))?;
        self.iter().try_for_each(|item| item.write(output))
    }
}

macro_rules! structs {
    ($($name:ty),*) => {$(
        impl Wire for $name {
            const TYPE: TType = TType::Struct;

            fn read(input: &mut dyn TInputProtocol) -> thrift::Result<Self> {
                Self::read_from_in_protocol(input)
            }

            fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
                self.write_to_out_protocol(output)
            }
        }
    )*};
}

structs!(Instruct, Reinstruct, Enrolment, Enrolled, Hello, Welcome, Heartbeat, HeartbeatReply);
structs!(Attachment, Proposal, Holdings, Progress, OutputRequest, OutputSlice);
structs!(CronSet, KeptCrons, CrontabFile, Configuration, ChunkRequest, Chunk, Failure);
structs!(Follower, Carried, Opening, ApiCall, ApiAnswer, StoredResult, Verdict);
