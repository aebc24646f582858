import drover.Json;
import drover.Result;
import drover.Verdict;

/** Runs on the scheduler with each of the Worker's results. Optional: delete it if you need none. */
public class Processor {
    public static Verdict exec(Result result) {
        // result.json() reads a JSON result, and result.ok() says whether the Worker succeeded.
        Verdict verdict = new Verdict().record(Json.object("text", result.text));
        if (result.text.equals("fail")) {
            verdict.fail("the text is \"fail\"");
        }
        return verdict;
    }
}
