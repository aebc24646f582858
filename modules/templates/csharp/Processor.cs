using Drover;

// Runs on the scheduler with each of the Worker's results. Optional: delete it if you need none.
public static class Processor
{
    public static Verdict Exec(Result result)
    {
        // result.Json() reads a JSON result, and result.Ok says whether the Worker succeeded.
        var verdict = new Verdict().Record(new { text = result.Text });
        if (result.Text == "fail")
        {
            verdict.Fail("the text is \"fail\"");
        }
        return verdict;
    }
}
