using Drover;

// Runs on the host. What it prints is the call's log. Assemblies in lib/ are referenced.
public static class Worker
{
    // Return text, or any object for JSON; Exec may be async. To fail, throw new Failure("why").
    public static object? Exec(Call call) => call.Text("text");
}
