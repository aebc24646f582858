using Drover;

// Runs on the scheduler by the rule in module.toml. Returns a queue to submit, or null.
public static class Tasker
{
    public static object? Exec() =>
        new { steps = new[] { new { id = "call", target = "*", module = ThisModule.Name } } };
}
