package drover;

/** Fails the call with a message and, optionally, a result. No stack trace is sent. */
public class Failure extends RuntimeException {
    private static final long serialVersionUID = 1;

    final transient Object result;

    public Failure(String message) {
        this(message, null);
    }

    public Failure(String message, Object result) {
        super(message);
        this.result = result;
    }
}
