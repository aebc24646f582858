package drover;

/** The module that is running. */
public final class ThisModule {
    private ThisModule() {}

    /** The name under which it is published. */
    public static String name() {
        return System.getenv("DROVER_MODULE");
    }
}
