<!--
  Spark's own repositories, in Spark's own order. Spark looks for a JAR only where it found the POM,
  and Maven leaves many a POM without its JAR. A dual chain looks for each of the two everywhere.
-->
<ivysettings>
  <properties environment="env"/>
  <property name="home" value="${user.home}/.ivy2.5.2"/>
  <property name="home" value="${env.PGLOGICAL_IVY_HOME}" ifset="env.PGLOGICAL_IVY_HOME"/>
  <property name="local" value="${home}/local/[organisation]/[module]/[revision]"/>
  <property name="central" value="https://repo1.maven.org/maven2/"/>
  <property name="central" value="${env.DEFAULT_ARTIFACT_REPOSITORY}" ifset="env.DEFAULT_ARTIFACT_REPOSITORY"/>
  <property name="packages" value="https://repos.spark-packages.org/"/>
  <property name="packages" value="${central}" ifset="env.DEFAULT_ARTIFACT_REPOSITORY"/>
  <settings defaultResolver="spark-list"/>
  <resolvers>
    <chain name="spark-list" dual="true" returnFirst="true">
      <ibiblio name="local-m2-cache" m2compatible="true" root="file:${user.home}/.m2/repository/"/>
      <filesystem name="local-ivy-cache">
        <ivy pattern="${local}/ivys/ivy.xml"/>
        <artifact pattern="${local}/[type]s/[artifact](-[classifier]).[ext]"/>
      </filesystem>
      <ibiblio name="central" m2compatible="true" root="${central}"/>
      <ibiblio name="spark-packages" m2compatible="true" root="${packages}"/>
    </chain>
  </resolvers>
</ivysettings>
