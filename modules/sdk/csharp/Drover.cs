// Drover's module SDK for C#. A module's parts are classes in the global namespace:
//
//   Worker      public static object? Exec(Call call)
//   Processor   public static Verdict? Exec(Result result)
//   Tasker      public static object? Exec()
//
// Each may be async. Text is returned as it is, null as nothing, and anything else as JSON.
// What a part prints is its log.

using System.Buffers.Binary;
using System.Globalization;
using System.Reflection;
using System.Text;
using System.Text.Encodings.Web;
using System.Text.Json;
using System.Text.Json.Nodes;

namespace Drover;

/// <summary>The module that is running.</summary>
public static class ThisModule
{
    /// <summary>The name under which it is published.</summary>
    public static string Name => Environment.GetEnvironmentVariable("DROVER_MODULE") ?? "";
}

/// <summary>Fails the call with a message and, optionally, a result. No stack trace is sent.</summary>
public class Failure(string message, object? result = null) : Exception(message)
{
    public object? Result { get; } = result;
}

/// <summary>What a Worker is asked to do. Parameters have been validated, and defaults filled in.</summary>
public sealed class Call
{
    internal Call(Fields fields)
    {
        Module = fields.Text(1) ?? "";
        Id = fields.Text(2) ?? "";
        Params = fields.Map(3);
        JobId = fields.Text(10);
        Variables = fields.Map(15);
        Secrets = fields.Map(17);
    }

    public string Module { get; }
    public string Id { get; }
    public string? JobId { get; }
    public IReadOnlyDictionary<string, string> Params { get; }
    public IReadOnlyDictionary<string, string> Variables { get; }
    public IReadOnlyDictionary<string, string> Secrets { get; }

    public string Text(string name) =>
        Params.GetValueOrDefault(name) ?? throw new Failure($"there is no parameter {name}");

    public long Integer(string name) =>
        long.TryParse(Text(name), NumberStyles.Integer, CultureInfo.InvariantCulture, out var value)
            ? value
            : throw new Failure($"the parameter {name} is not an integer");

    public double Number(string name) =>
        double.TryParse(Text(name), NumberStyles.Float, CultureInfo.InvariantCulture, out var value)
            ? value
            : throw new Failure($"the parameter {name} is not a number");

    public bool Boolean(string name) => Text(name) switch
    {
        "true" => true,
        "false" => false,
        _ => throw new Failure($"the parameter {name} is not true or false"),
    };
}

/// <summary>How a Worker's call ended on one host.</summary>
public sealed class Result
{
    internal Result(Fields fields)
    {
        Call = new Call(fields.Struct(1));
        Host = fields.Text(2) ?? "";
        DurationMs = fields.Integer(3) ?? 0;
        Text = fields.Text(4) ?? "";
        ExitCode = fields.Integer(11);
        Error = fields.Text(12);
    }

    public Call Call { get; }
    public string Host { get; }
    public int DurationMs { get; }
    public string Text { get; }
    public int? ExitCode { get; }
    public string? Error { get; }

    /// <summary>Whether the Worker succeeded.</summary>
    public bool Ok => ExitCode == 0;

    public JsonNode? Json() => JsonNode.Parse(Text);

    public T? Json<T>() => JsonSerializer.Deserialize<T>(Text, Serializer.Options);
}

/// <summary>What a Processor has to say about a result.</summary>
public sealed class Verdict
{
    private readonly StringBuilder lines = new();

    /// <summary>Stores a record: anything whose JSON is an object.</summary>
    public Verdict Record(object record)
    {
        var json = Serializer.Write(record);
        return json.StartsWith('{')
            ? Add("record", json)
            : throw new ArgumentException("a record must be a JSON object", nameof(record));
    }

    /// <summary>Fails the Worker's result.</summary>
    public Verdict Fail(string why) => Add("fail", Serializer.Write(why));

    public override string ToString() => lines.ToString();

    private Verdict Add(string key, string json)
    {
        lines.Append("{\"").Append(key).Append("\":").Append(json).Append("}\n");
        return this;
    }
}

// A class of its own, so that a module that returns only text never loads System.Text.Json.
internal static class Serializer
{
    public static readonly JsonSerializerOptions Options =
        new() { Encoder = JavaScriptEncoder.UnsafeRelaxedJsonEscaping, IncludeFields = true };

    public static string Write(object value) => JsonSerializer.Serialize(value, Options);
}

// The rest serves calls: framed Thrift, in the strict binary protocol.

internal enum Kind : byte
{
    Stop = 0, Bool = 2, Byte = 3, Double = 4, I16 = 6, I32 = 8, I64 = 10,
    String = 11, Struct = 12, Map = 13, Set = 14, List = 15, Uuid = 16,
}

internal sealed class Fields : Dictionary<int, object?>
{
    public string? Text(int number) => this.GetValueOrDefault(number) as string;

    public int? Integer(int number) => this.GetValueOrDefault(number) as int?;

    public Fields Struct(int number) => this.GetValueOrDefault(number) as Fields ?? [];

    public Dictionary<string, string> Map(int number) =>
        this.GetValueOrDefault(number) as Dictionary<string, string> ?? [];
}

internal sealed class Reader(byte[] frame)
{
    private int at;

    public int Integer() => BinaryPrimitives.ReadInt32BigEndian(Take(4));

    public string Text() => Encoding.UTF8.GetString(Take(Integer()));

    public Fields Struct()
    {
        var fields = new Fields();
        for (var kind = NextKind(); kind != Kind.Stop; kind = NextKind())
        {
            fields[BinaryPrimitives.ReadInt16BigEndian(Take(2))] = Value(kind);
        }
        return fields;
    }

    // Values of types that no known field has are skipped.
    private object? Value(Kind kind)
    {
        switch (kind)
        {
            case Kind.String:
                return Text();
            case Kind.Struct:
                return Struct();
            case Kind.I32:
                return Integer();
            case Kind.Map:
                var (keys, values) = (NextKind(), NextKind());
                var map = new Dictionary<string, string>();
                for (var left = Integer(); left > 0; left--)
                {
                    if ((Value(keys), Value(values)) is (string key, string value))
                    {
                        map[key] = value;
                    }
                }
                return map;
            case Kind.Set or Kind.List:
                var items = NextKind();
                for (var left = Integer(); left > 0; left--)
                {
                    Value(items);
                }
                return null;
            default:
                Take(kind switch
                {
                    Kind.Bool or Kind.Byte => 1,
                    Kind.I16 => 2,
                    Kind.Double or Kind.I64 => 8,
                    Kind.Uuid => 16,
                    _ => throw new InvalidDataException($"unknown Thrift type {kind}"),
                });
                return null;
        }
    }

    private Kind NextKind() => (Kind)frame[at++];

    private ReadOnlySpan<byte> Take(int length)
    {
        at += length;
        return frame.AsSpan(at - length, length);
    }
}

// One framed message, put together in memory so that it takes one write.
internal sealed class Message
{
    public const int Call = unchecked((int)0x80010001), Reply = Call + 1, Exception = Call + 2;

    private readonly MemoryStream bytes = new();

    public Message(int type, string name, int sequence) =>
        Integer(0).Integer(type).Text(name).Integer(sequence);

    public Message Field(Kind kind, byte number)
    {
        bytes.Write([(byte)kind, 0, number]);
        return this;
    }

    public Message Field(byte number, string? text) =>
        text is null ? this : Field(Kind.String, number).Text(text);

    public Message Integer(int value)
    {
        Span<byte> encoded = stackalloc byte[4];
        BinaryPrimitives.WriteInt32BigEndian(encoded, value);
        bytes.Write(encoded);
        return this;
    }

    public Message Stop()
    {
        bytes.WriteByte((byte)Kind.Stop);
        return this;
    }

    public ReadOnlySpan<byte> Frame()
    {
        Stop();
        var frame = bytes.GetBuffer().AsSpan(0, (int)bytes.Length);
        BinaryPrimitives.WriteInt32BigEndian(frame, frame.Length - 4);
        return frame;
    }

    private Message Text(string text)
    {
        var encoded = Encoding.UTF8.GetBytes(text);
        Integer(encoded.Length).bytes.Write(encoded);
        return this;
    }
}

internal sealed class Part(string name, Type[] parameters, Func<Fields, object[]> arguments)
{
    private MethodInfo? exec;
    private MethodInfo? asTask;
    private PropertyInfo? taskResult;

    public object? Run(Fields argument)
    {
        exec ??= Load();
        var value = exec.Invoke(null, BindingFlags.DoNotWrapExceptions, null, arguments(argument), null);
        if ((asTask is null ? value : asTask.Invoke(value, null)) is not Task task)
        {
            return value;
        }
        task.GetAwaiter().GetResult();
        return taskResult?.GetValue(task);
    }

    private MethodInfo Load()
    {
        var type = typeof(Part).Assembly.GetType(name) ?? throw new Failure($"there is no class {name}");
        var method = type.GetMethod("Exec", BindingFlags.Public | BindingFlags.Static, parameters)
            ?? throw new Failure($"{name} has no public static Exec({parameters.FirstOrDefault()?.Name})");
        asTask = method.ReturnType.GetMethod(nameof(ValueTask.AsTask), Type.EmptyTypes);
        // By the declared type, because at run time a plain Task has a placeholder for a result.
        taskResult = (asTask ?? method).ReturnType.GetProperty(nameof(Task<object>.Result));
        return method;
    }
}

internal static class Server
{
    private const int UnknownMethod = 1;

    private static readonly Dictionary<string, Part> Parts = new()
    {
        ["Worker:exec"] = new("Worker", [typeof(Call)], fields => [new Call(fields)]),
        ["Processor:exec"] = new("Processor", [typeof(Result)], fields => [new Result(fields)]),
        ["Tasker:exec"] = new("Tasker", [], _ => []),
    };

    private static void Main()
    {
        Console.SetOut(new StreamWriter(Console.OpenStandardOutput()) { AutoFlush = true });
        Console.SetError(new StreamWriter(Console.OpenStandardError()) { AutoFlush = true });
        using var calls = Open("DROVER_CALLS", FileAccess.Read, bufferSize: 8192);
        using var replies = Open("DROVER_REPLIES", FileAccess.Write, bufferSize: 0);
        var length = new byte[4];
        while (Fill(calls, length))
        {
            var frame = new byte[BinaryPrimitives.ReadInt32BigEndian(length)];
            if (!Fill(calls, frame))
            {
                break;
            }
            var reply = Answer(new Reader(frame));
            Flush(Console.Out);
            Flush(Console.Error);
            replies.Write(reply.Frame());
        }
        // Returning would wait for threads that the module left.
        Environment.Exit(0);
    }

    private static FileStream Open(string variable, FileAccess access, int bufferSize)
    {
        var path = Environment.GetEnvironmentVariable(variable)
            ?? throw new InvalidOperationException($"{variable} is not set");
        return new FileStream(path, FileMode.Open, access, FileShare.ReadWrite, bufferSize);
    }

    private static bool Fill(Stream from, byte[] bytes) =>
        from.ReadAtLeast(bytes, bytes.Length, throwOnEndOfStream: false) == bytes.Length;

    private static void Flush(TextWriter log)
    {
        try
        {
            log.Flush();
        }
        catch (ObjectDisposedException)
        {
            // The module closed it, which flushed it.
        }
    }

    private static Message Answer(Reader frame)
    {
        if (frame.Integer() != Message.Call)
        {
            throw new InvalidDataException("not a Thrift call");
        }
        var (name, sequence) = (frame.Text(), frame.Integer());
        if (!Parts.TryGetValue(name, out var part))
        {
            var unknown = new Message(Message.Exception, name, sequence);
            return unknown.Field(1, $"unknown method {name}").Field(Kind.I32, 2).Integer(UnknownMethod);
        }
        var argument = frame.Struct().Struct(1);
        Message Reply() => new(Message.Reply, name, sequence);
        Message Failed(string message, string? output, string? trace) =>
            Reply().Field(Kind.Struct, 1).Field(1, message).Field(2, output).Field(3, trace).Stop();
        // Nested, because a Failure's result may itself not be JSON.
        try
        {
            try
            {
                return Reply().Field(0, Render(part.Run(argument)));
            }
            catch (Failure failure)
            {
                return Failed(failure.Message, failure.Result is null ? null : Render(failure.Result), null);
            }
        }
        catch (Exception error)
        {
            // This one's own message does not say what went wrong.
            var cause = error is TypeInitializationException { InnerException: { } inner } ? inner : error;
            var firstLine = cause.Message.Split('\r', '\n')[0];
            return Failed($"{cause.GetType().Name}: {firstLine}", null, error.ToString());
        }
    }

    private static string Render(object? value) => value switch
    {
        null => "",
        string text => text,
        Verdict or StringBuilder => value.ToString() ?? "",
        _ => Serializer.Write(value),
    };
}
