// Drover's Thrift contract: TLS, framed transport, binary protocol.
// Fields 1 to 9 of `instruct` and `reinstruct` are published. Add optional fields from 10 up.
// After a change here, run `cargo xtask schema`.

// The slot of a cron that an execution is for.
struct Slot {
  1: required string cronId
  2: required i32 version
  3: required i64 scheduledMs
  4: optional string ticket     // from the assignment, if the host fired it
  5: optional bool onRequest    // it is a run on request, and takes up no slot
  6: optional bool exclusive    // skip it if the host is running this cron by itself
}

// A stored file that this host may fetch.
struct Blob {
  1: required string digest
  2: required i64 size
  3: required string ticket
}

// One link in the chain of release keys. Both are in hex.
struct ReleaseKey {
  1: required string publicKey
  2: required string signature  // by the key before it
}

// What was signed of the build in `content`.
struct SignedBuild {
  1: required string version
  2: required string platform
  3: required string signature
  4: required list<ReleaseKey> keys
}

struct instruct {
  1: string instruct            // the module
  2: string id                  // the execution
  3: map<string,string> param
  10: optional string jobId
  11: optional i64 timeoutMs
  12: optional string runAs
  13: optional i64 deadlineMs   // on the agent's clock; work that arrives later is not run
  14: optional bool cancel      // end this execution instead of starting it
  15: optional map<string,string> variables
  16: optional Slot slot
  17: optional map<string,string> secrets  // from variable to value
  18: optional string moduleVersion
  19: optional Blob modulePackage
  20: optional Blob content     // for `put` and `agent-update`
  21: optional i64 configVersion  // the host's settings must be at least this new
  22: optional SignedBuild build
}

enum Ending {
  EXITED = 1
  TIMED_OUT = 2
  CANCELLED = 3
  NOT_STARTED = 4               // `error` says why
  EXPIRED = 5                   // arrived after its deadline
  LOST = 6                      // started, but nobody saw it end
  SKIPPED = 7                   // of a cron: it overlapped, or has run already
  MISSED = 8                    // of a cron: it was too late
}

// The first and last bytes of a stream. `total` counts those in between too.
struct Captured {
  1: required binary head
  2: required binary tail
  3: required i64 total
}

struct reinstruct {
  1: instruct ins
  2: string ip
  3: i32 costtime               // milliseconds
  4: string memo                // the result as text; a command's bytes are in 13 and 14
  10: optional Ending ending
  11: optional i32 exitCode
  12: optional string error
  13: optional Captured stdout
  14: optional Captured stderr
  15: optional string user
  16: optional i64 journalSeq
  17: optional i64 ageMs        // how long ago the command ended
}

struct Enrolment {
  1: required string secret
  2: required string name
  3: required binary publicKey  // Ed25519, raw
  4: required string place      // a digest of the machine's ids and the data folder's path
}

struct HostCertificate {
  1: required binary der
  2: required i64 expiresMs
}

struct Attachment {
  1: required string hostName
  2: required i64 maxRunning
  3: required string rebootCommand
  4: required string allowedModules  // the path of the host's own list
  5: optional string version    // the agent's, unless it is on trial
  6: optional string failedAttempt  // the last update that was rolled back, and why
  7: optional string failure
}

// A build that the keeper has stored, for the agent to try.
struct Proposal {
  1: required string version
  2: required string digest
  3: required i32 withinS
  4: required string attempt
}

// What a host's keeper knows. Anything else was either never started or is already delivered.
struct Holdings {
  1: required string journalId
  2: required i64 journalSeq    // counts the commands that the journal has ever admitted
  3: required list<string> executions
  4: optional string version    // the keeper's
}

struct Heartbeat {
  1: required i64 clockMs       // monotonic, and counts time asleep
  2: required i64 wallMs
  3: required i64 certificateExpiresMs
  4: optional map<string,string> facts
  5: optional string releaseKey // the last that it has heard of
}

struct HeartbeatReply {
  1: optional HostCertificate renewed
  2: optional list<string> schedulers  // in a cluster: the addresses of those that take agents
  3: optional list<ReleaseKey> releaseKeys  // the oldest first, if the last is news
}

struct Hello {
  1: required i32 oldestProtocol
  2: required i32 newestProtocol
  3: required string version
  4: required string place
  5: required list<string> earlierSessions  // if the scheduler's latest is not here, this is a copy or a snapshot
  6: required string session
  7: required Holdings holdings
  8: required Heartbeat heartbeat
}

struct Refusal {
  1: required string reason
  2: required bool permanent    // trying again cannot help
}

struct Enrolled {
  1: optional Refusal refusal
  2: optional HostCertificate certificate
}

// How a host reaches its own nodes in ZooKeeper.
struct RegistryAccess {
  1: required string servers
  2: required string credential
  3: optional string ca         // PEM; with it, the connection is TLS
}

struct Welcome {
  1: optional Refusal refusal
  2: optional i32 protocol
  3: optional string hostId
  4: optional RegistryAccess registry
}

struct Progress {
  1: required string id
  2: required i64 ageMs         // how long ago the command started
  3: required i64 outputBytes
  4: required i64 journalSeq
  5: optional Slot slot         // if the host fired it
}

struct OutputRequest {
  1: required string id
  2: required bool stderr
  3: required i64 offset
  4: required i32 limit
}

// `offset` is past the one asked for when the bytes in between were dropped.
struct OutputSlice {
  1: required i64 offset
  2: required binary data
  3: required i64 total
}

// A cron that a host fires by itself.
struct Assignment {
  1: required string cronId
  2: required i32 version
  3: required string ticket     // proves to the scheduler that this host was given this version
  4: required string rule
  5: required string zone
  6: required string overlap
  7: required i64 latenessMs
  8: required bool catchUp
  9: required i64 delayMs
  10: required i64 afterMs      // slots up to here are not the host's
  11: required instruct work
  12: required i64 reportedMs   // the last slot that the scheduler has heard of, for a journal that went backwards
  13: optional i64 untilMs      // set by the host from `handedOver`
}

// All that a host should have. It drops any other, unless the scheduler fires that from the time given.
struct CronSet {
  1: required list<Assignment> crons
  2: required map<string,i64> handedOver
}

// What a host keeps on disk, to fire its crons with no scheduler.
struct KeptCrons {
  1: required list<Assignment> crons
  2: required Attachment attachment
  3: required string place
  4: required string bootId     // `@reboot` has been fired for this boot
}

struct CrontabFile {
  1: required string path
  2: optional string user
  3: required binary text
  4: optional string error
  5: optional bool isTask       // a job of Windows's Task Scheduler, as XML
}

struct Configuration {
  1: required i64 version
  2: required i64 outputLimitBytes
  3: required map<string,string> variables
  4: optional i64 maxRunning
  5: optional string logLevel
}

struct ChunkRequest {
  1: required Blob blob
  2: required i64 position
}

// One piece of a file. `id` is the execution of `get` that sends it.
struct Chunk {
  1: required i64 position
  2: required binary data
  3: optional string id
}

struct Follower {
  1: required string id
  2: required i64 epoch
}

// One frame of a link that runs inside another. With no frame, that link has closed.
struct Carried {
  1: required i64 channel
  2: optional binary frame
  3: optional string reason
}

// A new channel: an agent's connection if it has an address, and otherwise one call of the API.
struct Opening {
  1: required i64 channel
  2: optional string address
  3: optional string publicKey
}

struct ApiCall {
  1: required string operation
  2: required binary arguments  // JSON
  3: required binary origin     // JSON
  4: required i64 directoryVersion
  5: optional string tokenId
}

// An operation's output, or some of a stream's. Each is JSON.
struct ApiAnswer {
  1: required list<binary> items
  2: optional binary problem
}

struct StoredStream {
  1: required i64 head
  2: required i64 tail
  3: required i64 total
  4: required string sha256
}

// A result whose stdout and stderr are in the database already.
struct StoredResult {
  1: required reinstruct result
  2: required list<StoredStream> streams
}

struct Verdict {
  1: required string text
  2: required bool hasFailed
}

service AgentService {
  // Returns the ids that it has journalled. Work that waits for a free slot is journalled at its turn.
  list<string> instructionInvokeAsync(1: list<instruct> instruct)
  reinstruct instructionInvokeSync(1: instruct instruct)
  OutputSlice readOutput(1: OutputRequest request)
  string probe(1: string text)
  // Returns once the set is on disk.
  string assignCrons(1: CronSet crons)
  list<CrontabFile> readCrontabs(1: string unused)
  string configure(1: Configuration configuration)
}

service SchedulerService {
  // Returns once the result is committed.
  string dataTransport(1: reinstruct reinstruct)
  // For clients: runs one module call on the target `ip`, and returns the ended job as JSON.
  string instructionTransit(1: string ip, 2: instruct instruct)
  Enrolled enrol(1: Enrolment enrolment)
  Welcome hello(1: Hello hello)
  HeartbeatReply heartbeat(1: Heartbeat heartbeat)
  Chunk readFile(1: ChunkRequest request)
  string writeFile(1: Chunk chunk)
  oneway void progress(1: list<Progress> progress)
}

// For other systems. `ip` is any target. docs/thrift.md has the details.
service InterfaceService {
  string createQueue(1: string ip, 2: string instruct, 3: string jsonParam, 4: string depend)
  string subQueue(1: string queueId)
  string stopQueue(1: string queueId)
  string getQueue(1: string queueId)
  string createCron(1: string ip, 2: string type, 3: string instruct, 4: string jsonParam, 5: string rule)
  string getCron(1: string ip)
  string deleteCron(1: string ip, 2: string cronId)
}

// The first call of a client that is no agent.
service AuthService {
  void login(1: string token)
}

// The parts of a module in Python, Java or C#, over pipes. The message's name is `Worker:exec` and so on.
exception Failure {
  1: string message
  2: optional string output
  3: optional string trace
}

// Thrift's Python generator refuses the name `exec`, so these are given as comments:
//   service Worker { string exec(1: instruct instruct) throws (1: Failure failure) }
//   service Processor { string exec(1: reinstruct reinstruct) throws (1: Failure failure) }
//   service Tasker { string exec() throws (1: Failure failure) }

// Between the leader and each other scheduler, which dials it.
service PeerService {
  // The first call. It fails unless the callee leads at this epoch.
  string follow(1: Follower follower)
  oneway void open(1: Opening opening)
  oneway void carry(1: Carried carried)
  // Either way. Returns once the callee has that version.
  string refreshDirectory(1: i64 version)

  // On the channel of a call.
  ApiAnswer callApi(1: ApiCall call)
  // The next items of a stream. None is its end.
  ApiAnswer pull(1: string unused)

  // On the channel of an agent, beside the agent's own calls.
  string transportStored(1: StoredResult result)
  Verdict process(1: reinstruct shown)
}

// Between an agent and its keeper, on a local socket.
service KeeperService extends AgentService {
  Holdings attach(1: Attachment attachment)
  // From the keeper. The next agent to attach, not counting one on trial, shows how it went.
  oneway void propose(1: Proposal proposal)
}
