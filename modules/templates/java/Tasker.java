import drover.Json;
import drover.ThisModule;
import java.util.List;

/** Runs on the scheduler by the rule in module.toml. Returns a queue to submit, or null. */
public class Tasker {
    public static Object exec() {
        var step = Json.object("id", "call", "target", "*", "module", ThisModule.name());
        return Json.object("steps", List.of(step));
    }
}
