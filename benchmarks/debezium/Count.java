import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;

/** Reads a slot with Debezium's embedded engine, and exits once it has counted so many changes. */
public class Count {
    public static void main(String[] arguments) throws Exception {
        long wanted = Long.parseLong(arguments[0]);
        Properties properties = new Properties();
        properties.load(System.in);
        AtomicLong counted = new AtomicLong();
        DebeziumEngine.create(Connect.class)
            .using(properties)
            .notifying((events, committer) -> {
                if (counted.addAndGet(events.size()) >= wanted) {
                    System.out.println(counted);
                    Runtime.getRuntime().halt(0);
                }
            })
            .using((success, message, error) -> {
                System.err.println(message);
                Runtime.getRuntime().halt(1);
            })
            .build()
            .run();
    }
}
