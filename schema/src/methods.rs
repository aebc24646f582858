//! The methods of `drover.thrift`. The generated argument types are private and their handlers block.

use crate::Wire;
use crate::generated::*;

/// A method whose one argument is field 1.
pub trait Method: 'static {
    const NAME: &'static str;
    type Argument: Wire;
    type Reply: Wire;
}

macro_rules! methods {
    ($($marker:ident $name:literal ($argument:ty) -> $reply:ty;)*) => {$(
        pub struct $marker;

        impl Method for $marker {
            const NAME: &'static str = $name;
            type Argument = $argument;
            type Reply = $reply;
        }
    )*};
}

methods! {
    InvokeAsync "instructionInvokeAsync" (Vec<Instruct>) -> Vec<String>;
    InvokeSync "instructionInvokeSync" (Instruct) -> Reinstruct;
    ReadOutput "readOutput" (OutputRequest) -> OutputSlice;
    Probe "probe" (String) -> String;
    AssignCrons "assignCrons" (CronSet) -> String;
    ReadCrontabs "readCrontabs" (String) -> Vec<CrontabFile>;
    Configure "configure" (Configuration) -> String;
    ReadFile "readFile" (ChunkRequest) -> Chunk;
    WriteFile "writeFile" (Chunk) -> String;
    Attach "attach" (Attachment) -> Holdings;
    DataTransport "dataTransport" (Reinstruct) -> String;
    Enrol "enrol" (Enrolment) -> Enrolled;
    SayHello "hello" (Hello) -> Welcome;
    Beat "heartbeat" (Heartbeat) -> HeartbeatReply;
    Follow "follow" (Follower) -> String;
    RefreshDirectory "refreshDirectory" (i64) -> String;
    CallApi "callApi" (ApiCall) -> ApiAnswer;
    Pull "pull" (String) -> ApiAnswer;
    TransportStored "transportStored" (StoredResult) -> String;
    Process "process" (Reinstruct) -> Verdict;
    // One-way: their replies are never sent.
    Propose "propose" (Proposal) -> String;
    Open "open" (Opening) -> String;
    Carry "carry" (Carried) -> String;
    ReportProgress "progress" (Vec<Progress>) -> String;
}
