using System.Diagnostics;
using System.Net.Sockets;
using System.Text;
using System.Text.Json.Nodes;
using Drover;

public static class Worker
{
    private const int MaxBodyBytes = 1 << 20;
    private const int MaxTimeoutSeconds = 3600;

    public static async Task<JsonObject> Exec(Call call)
    {
        var seconds = call.Number("timeout_s");
        if (seconds is not (> 0 and <= MaxTimeoutSeconds))
        {
            throw new Failure($"timeout_s must be more than 0 and at most {MaxTimeoutSeconds}");
        }
        var http = call.Text("url") != "";
        if (http == (call.Integer("port") != 0))
        {
            throw new Failure("give either port or url");
        }

        var result = new JsonObject();
        var clock = Stopwatch.StartNew();
        using var timeout = new CancellationTokenSource(TimeSpan.FromSeconds(seconds));
        string? problem;
        try
        {
            problem = await (http ? Get(call, result, timeout.Token) : Connect(call, result, timeout.Token));
        }
        catch (OperationCanceledException)
        {
            problem = $"timed out after {seconds} s";
        }
        catch (Exception error) when (error is SocketException or HttpRequestException or IOException)
        {
            problem = error.GetBaseException().Message;
        }
        result["ok"] = problem is null;
        result["duration_ms"] = clock.ElapsedMilliseconds;
        if (problem is null)
        {
            return result;
        }
        result["error"] = problem;
        throw new Failure(problem, result);
    }

    // This and Get add what they learn to the result, and return what is wrong, if anything.
    private static async Task<string?> Connect(Call call, JsonObject result, CancellationToken timeout)
    {
        var (host, port) = (call.Text("host"), call.Integer("port"));
        if (host == "" || port is < 1 or > ushort.MaxValue)
        {
            throw new Failure("give a host, and a port from 1 to 65535");
        }
        if (call.Integer("status") != 0 || call.Text("text") != "")
        {
            throw new Failure("status and text need a url");
        }
        result["host"] = host;
        result["port"] = port;
        using var client = new TcpClient();
        // The resolver may ignore the token, so stop waiting for it too.
        await client.ConnectAsync(host, (int)port, timeout).AsTask().WaitAsync(timeout);
        return null;
    }

    private static async Task<string?> Get(Call call, JsonObject result, CancellationToken timeout)
    {
        if (!Uri.TryCreate(call.Text("url"), UriKind.Absolute, out var url)
            || url.Scheme is not ("http" or "https"))
        {
            throw new Failure("url must be an http or https URL");
        }
        result["url"] = url.OriginalString;
        // A client for each check: a kept connection would hide a server that takes no new ones.
        var handler = new SocketsHttpHandler { AllowAutoRedirect = false, UseProxy = false };
        using var client = new HttpClient(handler) { Timeout = Timeout.InfiniteTimeSpan };
        using var response = await client.GetAsync(url, HttpCompletionOption.ResponseHeadersRead, timeout);
        var (status, expected) = ((int)response.StatusCode, call.Integer("status"));
        result["status"] = status;
        if (expected == 0 ? !response.IsSuccessStatusCode : status != expected)
        {
            return $"the status is {status}, not {(expected == 0 ? "2xx" : expected)}";
        }
        var text = Encoding.UTF8.GetBytes(call.Text("text"));
        return text.Length == 0 || await Contains(response.Content, text, timeout)
            ? null
            : "the body does not contain the text";
    }

    // Stops at the first match, because a body may never end.
    private static async Task<bool> Contains(HttpContent content, byte[] text, CancellationToken timeout)
    {
        await using var stream = await content.ReadAsStreamAsync(timeout);
        var body = new byte[MaxBodyBytes];
        int length = 0, count;
        while (length < body.Length && (count = await stream.ReadAsync(body.AsMemory(length), timeout)) > 0)
        {
            var from = Math.Max(0, length - text.Length);
            length += count;
            if (body.AsSpan(from..length).IndexOf(text) >= 0)
            {
                return true;
            }
        }
        return false;
    }
}
