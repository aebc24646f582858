import drover.Call;

/** Runs on the host. What it prints is the call's log. Jars in lib/ are on the class path. */
public class Worker {
    public static Object exec(Call call) {
        // Return text, or a Map or List for JSON. To fail, throw new drover.Failure("why").
        return call.text("text");
    }
}
